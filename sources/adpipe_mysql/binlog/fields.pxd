cimport cython
from libc.stdint cimport int64_t

from adpipe_mysql.binlog cimport native

cdef object Decimal


cdef class Field:
    cdef readonly int width, prefix
    cdef public object name
    cdef public bint json
    cdef int64_t start, end, old_start, old_end
    cpdef object read(self, bytes data, int64_t at, int64_t end)

cdef class Converted(Field):
    cdef object convert
    cpdef object read(self, bytes data, int64_t at, int64_t end)

cdef class Utf8(Field):
    cpdef object read(self, bytes data, int64_t at, int64_t end)

cdef class Signed(Field):
    cpdef object read(self, bytes data, int64_t at, int64_t end)

cdef class Unsigned(Field):
    cpdef object read(self, bytes data, int64_t at, int64_t end)

cdef class Year(Field):
    cpdef object read(self, bytes data, int64_t at, int64_t end)

cdef class Double(Field):
    cpdef object read(self, bytes data, int64_t at, int64_t end)

cdef class Float(Field):
    cpdef object read(self, bytes data, int64_t at, int64_t end)

cdef class Enum(Field):
    cdef list members
    cpdef object read(self, bytes data, int64_t at, int64_t end)

cdef class Fixed(Field):
    cdef bytes groups
    cdef int precision, scale
    @cython.locals(number=int64_t, top=int64_t, limit=int64_t)
    cpdef object read(self, bytes data, int64_t at, int64_t end)

cdef int _group_width(int digits) noexcept

cdef class Date(Field):
    cpdef object read(self, bytes data, int64_t at, int64_t end)

cdef class Temporal(Field):
    cdef int scale, fraction, unit
    cdef int64_t micros(self, bytes data, int64_t end) except -1
    cdef str spell(self, str seconds, int64_t micros)

cdef class DateTime(Temporal):
    cpdef object read(self, bytes data, int64_t at, int64_t end)

cdef class Timestamp(Temporal):
    cpdef object read(self, bytes data, int64_t at, int64_t end)

cdef class Time(Temporal):
    @cython.locals(one=int64_t)
    cpdef object read(self, bytes data, int64_t at, int64_t end)
