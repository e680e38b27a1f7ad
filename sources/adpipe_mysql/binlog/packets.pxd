cimport cython
from libc.stdint cimport int64_t

from adpipe_mysql.binlog cimport native

cdef int HEADER, FORMAT_DESCRIPTION, PAYLOAD, _FULL_PACKET, _LARGE
cdef object crc32


@cython.final
cdef class Packets:
    cdef object spool, payload, large, crc
    cdef bytes buffer
    cdef int64_t at, remaining
    cdef int checksum
    cdef bint continued
    cpdef bytes take(self)
    cdef bytes _describe(self, bytes event)
    cdef bytes _gather(self)
