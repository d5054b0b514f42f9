/* The launch hook for aarch64. hook.py gives the same steps as pseudocode.
 * Run scripts/assemble-hook after any change.
 *
 * A launcher's arguments fill up to 11 words: eight in x0 to x7, and three on the stack. Calls
 * preserve x19, so x19 holds the table throughout. x16 and x17 are scratch registers.
 */
.include "hook_layout.inc"

/* The stack, as offsets from sp after the prologue. The size keeps sp a multiple of 16. */
.equ .LOUTGOING, 0                              /* The launcher's three stack arguments. */
.equ .LSAVED_X29, 32                            /* And x30. */
.equ .LFRAME, 48
.equ .LWORDS, .LFRAME + FRAME_WORDS
.equ .LSAVED_X19, .LFRAME + FRAME_SIZE
.equ .LLOCAL_BYTES, (.LSAVED_X19 + 8 + 15) & -16

/* Call the function whose address is in a field of the table. */
.macro call_field offset
    ldr     x16, [x19, \offset]
    blr     x16
.endm

/* Jump to `target` if this thread may take the GIL. The argument registers are clobbered. */
.macro jump_if_python_may_be_called target
    call_field TABLE_THREAD_HAS_PYTHON_STATE
    cbnz    x0, \target
.endm

/* Call the Python function in a field of the table, with the number in x2 as its argument. */
.macro call_python offset
    ldr     x0, [x19, \offset]
    ldr     x1, [x19, TABLE_FORMAT]
    call_field TABLE_CALL
.endm

.text
    sub     sp, sp, .LLOCAL_BYTES
    stp     x29, x30, [sp, .LSAVED_X29]
    add     x29, sp, .LSAVED_X29
    str     x19, [sp, .LSAVED_X19]
    ldr     x19, .Ltable_address

    /* Save the arguments in the frame. */
    stp     x0, x1, [sp, .LWORDS + 0 * 8]
    stp     x2, x3, [sp, .LWORDS + 2 * 8]
    stp     x4, x5, [sp, .LWORDS + 4 * 8]
    stp     x6, x7, [sp, .LWORDS + 6 * 8]
.irp n, 0, 1, 2
    ldr     x16, [sp, .LLOCAL_BYTES + \n * 8]
    str     x16, [sp, .LWORDS + (8 + \n) * 8]
    str     x16, [sp, .LOUTGOING + \n * 8]
.endr

    /* A failed launch overwrites CUDA's last error, so note what it holds now. */
    ldr     x0, [x19, TABLE_PEEK]
    cbz     x0, .Lpeeked
    blr     x0
.Lpeeked:
    str     w0, [sp, .LFRAME + FRAME_ERROR_BEFORE]

    /* A launch is blocked only if the listener can be told of the launch. */
    ldr     x16, [x19, TABLE_SHARED]
    ldr     x16, [x16, SHARED_IS_BLOCKING]
    cbz     x16, .Llaunch
    jump_if_python_may_be_called .Lblocked

.Llaunch:
    ldp     x0, x1, [sp, .LWORDS + 0 * 8]
    ldp     x2, x3, [sp, .LWORDS + 2 * 8]
    ldp     x4, x5, [sp, .LWORDS + 4 * 8]
    ldp     x6, x7, [sp, .LWORDS + 6 * 8]
    call_field TABLE_LAUNCH
    cbnz    w0, .Lfailed
    ldr     x16, [x19, TABLE_SHARED]
    ldr     x17, [x16, SHARED_LAUNCH_COUNT]
    add     x17, x17, 1
    str     x17, [x16, SHARED_LAUNCH_COUNT]

.Lleave:                                        /* The code is in w0. */
    mov     x17, x19
    ldr     x19, [sp, .LSAVED_X19]
    ldp     x29, x30, [sp, .LSAVED_X29]
    add     sp, sp, .LLOCAL_BYTES
    cmp     w0, THROW
    b.eq    .Lthrow
    ret

    /* The hook has no unwind tables, so an exception could not pass through its frame. That frame
     * is gone by now, and the jump makes the extension itself seem to have thrown. */
.Lthrow:
    ldr     x0, [x17, TABLE_MESSAGE]
    ldr     x16, [x17, TABLE_THROW]
    br      x16

.Lblocked:
    mov     w0, BLOCKED
.Lfailed:
    str     w0, [sp, .LFRAME + FRAME_CODE]
    jump_if_python_may_be_called .Ltake_gil

    /* This thread must not wait for the GIL, so Python's main thread is told later. */
    ldr     x16, [sp, .LWORDS]
    str     x16, [x19, TABLE_KERNEL]
    ldr     w1, [sp, .LFRAME + FRAME_CODE]
    b       .Ltell_later

.Ltake_gil:
    mov     w16, TRIES
    str     w16, [sp, .LFRAME + FRAME_TRIES]
    str     wzr, [sp, .LFRAME + FRAME_IS_ANSWERED]
    str     xzr, [sp, .LFRAME + FRAME_ERROR]
    call_field TABLE_TAKE_GIL
    str     w0, [sp, .LFRAME + FRAME_GIL]

.Lask_listener:
    add     x2, sp, .LFRAME
    call_python TABLE_LISTENER
    cbnz    x0, .Lreturned
    add     x0, sp, .LFRAME + FRAME_ERROR
    add     x1, sp, .LFRAME + FRAME_ERROR + 8
    add     x2, sp, .LFRAME + FRAME_ERROR + 16
    call_field TABLE_FETCH_ERROR
    ldr     w16, [sp, .LFRAME + FRAME_TRIES]
    subs    w16, w16, 1
    str     w16, [sp, .LFRAME + FRAME_TRIES]
    b.gt    .Lask_listener
    b       .Lrelease_gil

.Lreturned:
    call_field TABLE_DROP
.Lrelease_gil:
    ldr     w0, [sp, .LFRAME + FRAME_GIL]
    call_field TABLE_RELEASE_GIL
    ldr     w16, [sp, .LFRAME + FRAME_TRIES]
    cmp     w16, TRIES
    b.eq    .Lanswered
    mov     w1, 0                               /* The listener has kept an exception to raise. */

.Ltell_later:                                   /* The code is in w1. */
    adr     x0, .Lpending
    call_field TABLE_ADD_PENDING_CALL

.Lanswered:
    ldr     w0, [sp, .LFRAME + FRAME_CODE]
    b       .Lleave

    /* The pending call. Python's main thread makes it, with the GIL, and with the code in x0. */
.Lpending:
    stp     x29, x30, [sp, -32]!
    mov     x29, sp
    str     x19, [sp, 16]
    ldr     x19, .Ltable_address
    mov     x2, x0
    call_python TABLE_NOTICE
    cbz     x0, .Lpending_raised
    call_field TABLE_DROP
    mov     w0, 0
    b       .Lpending_ends
.Lpending_raised:
    mov     w0, -1                              /* Returning -1 has Python raise the exception. */
.Lpending_ends:
    ldr     x19, [sp, 16]
    ldp     x29, x30, [sp], 32
    ret

    /* hook.py writes the table's address straight after the code. */
    .balign 8, 0
.Ltable_address:
