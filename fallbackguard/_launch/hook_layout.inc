/* What the assembly files and hook.py must agree on.
 *
 * Each offset is named STRUCTURE_FIELD, after the ctypes structure in hook.py that explains the
 * field. tests/internals/launch/test_hook.py fails if a value here differs from Python's.
 */

/* Two codes of ours, which no CUDA call returns. */
.equ THROW, -1
.equ BLOCKED, -2

/* The listener is called at most this often for one launch. */
.equ TRIES, 4

/* Shared: one for each group of hooks that are blocked together. */
.equ SHARED_IS_BLOCKING, 0
.equ SHARED_LAUNCH_COUNT, 8
.equ SHARED_SIZE, 16

/* _AddressTable: one for each hook. */
.equ TABLE_SHARED, 0
.equ TABLE_LAUNCH, 8
.equ TABLE_THREAD_HAS_PYTHON_STATE, 16
.equ TABLE_TAKE_GIL, 24
.equ TABLE_RELEASE_GIL, 32
.equ TABLE_CALL, 40
.equ TABLE_FORMAT, 48
.equ TABLE_DROP, 56
.equ TABLE_FETCH_ERROR, 64
.equ TABLE_ADD_PENDING_CALL, 72
.equ TABLE_LISTENER, 80
.equ TABLE_NOTICE, 88
.equ TABLE_KERNEL, 96
.equ TABLE_THROW, 104
.equ TABLE_MESSAGE, 112
.equ TABLE_PEEK, 120
.equ TABLE_SIZE, 128

/* Frame: one for each launch, on the stack of the thread that makes the launch. */
.equ FRAME_WORDS, 0
.equ FRAME_CODE, 88
.equ FRAME_TRIES, 92
.equ FRAME_IS_ANSWERED, 96
.equ FRAME_GIL, 100
.equ FRAME_ERROR, 104
.equ FRAME_ERROR_BEFORE, 128
.equ FRAME_SIZE, 136

/* _LookupTable: one for each lookup that is wrapped. */
.equ LOOKUP_FUNCTION, 0
.equ LOOKUP_HANDLE, 8
.equ LOOKUP_PAIRS, 16
.equ LOOKUP_SIZE, 24
