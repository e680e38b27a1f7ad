cimport cython
from libc.stdint cimport int64_t

from adpipe_mysql.binlog cimport native
from adpipe_mysql.binlog.fields cimport Field, Fixed

cdef int MAX_DEPTH


cdef class Json(Field):
    cdef int64_t budget
    cpdef object read(self, bytes data, int64_t at, int64_t end)
    cpdef object document(self, bytes data, int64_t at, int64_t end)
    cdef int64_t _claim(self, int64_t at, int64_t count, int64_t end) except -1
    @cython.locals(count=int64_t, shift=int, column_type=int)
    cdef object _value(self, bytes data, int kind, int64_t at, int64_t end, int depth)
    @cython.locals(members=dict, items=list)
    cdef object _container(
        self, bytes data, bint keyed, int word, int64_t at, int64_t end, int depth
    )

cdef int _width(int kind) except -1
cdef object _scalar(bytes data, int kind, int64_t at)
