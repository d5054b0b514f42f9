/* What the two assembly files and hook.py must agree on.
 *
 * Each offset is named STRUCTURE_FIELD, after the ctypes structure in hook.py that explains the
 * field. tests/cuda/test_hook.py fails if a value here differs from Python's.
 */

/* Two codes of ours, which no CUDA call returns. */
.equ THROW, -1
.equ HELD, -2

/* The listener is called at most this often for one launch. */
.equ TRIES, 2

/* _Shared: one block for the whole process. */
.equ SHARED_IS_HOLDING, 0
.equ SHARED_TRUSTS_THREADS, 8
.equ SHARED_LAUNCH_COUNT, 16
.equ SHARED_SIZE, 24

/* _Table: one for each hook. */
.equ TABLE_SHARED, 0
.equ TABLE_LAUNCH, 8
.equ TABLE_THREAD_HAS_PYTHON_STATE, 16
.equ TABLE_LISTENER, 24
.equ TABLE_THROW, 32
.equ TABLE_MESSAGE, 40
.equ TABLE_ADD_PENDING_CALL, 48
.equ TABLE_NOTICE, 56
.equ TABLE_KERNEL, 64
.equ TABLE_SIZE, 72

/* Frame: one for each launch, on the stack of the thread that makes the launch. */
.equ FRAME_WORDS, 0
.equ FRAME_CODE, 64
.equ FRAME_TRIES, 68
.equ FRAME_SIZE, 72
