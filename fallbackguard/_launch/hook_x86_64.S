/* The launch hook for x86-64. hook.py gives the same steps as pseudocode.
 * Run scripts/assemble-hook after any change.
 *
 * A launcher's arguments fill up to 11 words. The System V convention passes six in rdi, rsi, rdx,
 * rcx, r8 and r9, and five on the stack. Calls preserve rbx, so rbx holds the table throughout.
 */
.intel_syntax noprefix
.include "hook_layout.inc"

/* The stack, as offsets from rsp after the prologue. The size keeps rsp a multiple of 16. */
.equ .LOUTGOING, 0                              /* The launcher's five stack arguments. */
.equ .LFRAME, 48
.equ .LWORDS, .LFRAME + FRAME_WORDS
.equ .LLOCAL_BYTES, (.LFRAME + FRAME_SIZE + 15) & -16
.equ .LINCOMING, .LLOCAL_BYTES + 16             /* Past the saved rbx and the return address. */

/* Jump to `target` if this thread may take the GIL. The argument registers are clobbered. */
.macro jump_if_python_may_be_called target
    call    [rbx + TABLE_THREAD_HAS_PYTHON_STATE]
    test    rax, rax
    jnz     \target
.endm

/* Call the Python function in a field of the table, with the number in rdx as its argument. */
.macro call_python offset
    mov     rdi, [rbx + \offset]
    mov     rsi, [rbx + TABLE_FORMAT]
    xor     eax, eax                            /* The call is variadic, and passes no floats. */
    call    [rbx + TABLE_CALL]
.endm

.text
    endbr64                                     /* Mark a valid target for an indirect call. */
    push    rbx
    sub     rsp, .LLOCAL_BYTES
    mov     rbx, [rip + .Ltable_address]

    /* Save the arguments in the frame. */
    mov     [rsp + .LWORDS + 0 * 8], rdi
    mov     [rsp + .LWORDS + 1 * 8], rsi
    mov     [rsp + .LWORDS + 2 * 8], rdx
    mov     [rsp + .LWORDS + 3 * 8], rcx
    mov     [rsp + .LWORDS + 4 * 8], r8
    mov     [rsp + .LWORDS + 5 * 8], r9
.irp n, 0, 1, 2, 3, 4
    mov     rax, [rsp + .LINCOMING + \n * 8]
    mov     [rsp + .LWORDS + (6 + \n) * 8], rax
.endr

    /* A failed launch overwrites CUDA's last error, so note what it holds now. */
    mov     rax, [rbx + TABLE_PEEK]
    test    rax, rax
    jz      .Lpeeked
    call    rax
.Lpeeked:
    mov     [rsp + .LFRAME + FRAME_ERROR_BEFORE], eax

    /* A launch is blocked only if the listener can be told of the launch. */
    mov     rax, [rbx + TABLE_SHARED]
    cmp     qword ptr [rax + SHARED_IS_BLOCKING], 0
    je      .Llaunch
    jump_if_python_may_be_called .Lblocked

.Llaunch:
    mov     rdi, [rsp + .LWORDS + 0 * 8]
    mov     rsi, [rsp + .LWORDS + 1 * 8]
    mov     rdx, [rsp + .LWORDS + 2 * 8]
    mov     rcx, [rsp + .LWORDS + 3 * 8]
    mov     r8, [rsp + .LWORDS + 4 * 8]
    mov     r9, [rsp + .LWORDS + 5 * 8]
.irp n, 0, 1, 2, 3, 4
    mov     rax, [rsp + .LWORDS + (6 + \n) * 8]
    mov     [rsp + .LOUTGOING + \n * 8], rax
.endr
    call    [rbx + TABLE_LAUNCH]
    test    eax, eax
    jnz     .Lfailed
    mov     rcx, [rbx + TABLE_SHARED]
    inc     qword ptr [rcx + SHARED_LAUNCH_COUNT]

.Lleave:                                        /* The code is in eax. */
    mov     rcx, rbx
    add     rsp, .LLOCAL_BYTES
    pop     rbx
    cmp     eax, THROW
    je      .Lthrow
    ret

    /* The hook has no unwind tables, so an exception could not pass through its frame. That frame
     * is gone by now, and the jump makes the extension itself seem to have thrown. */
.Lthrow:
    mov     rdi, [rcx + TABLE_MESSAGE]
    jmp     [rcx + TABLE_THROW]

.Lblocked:
    mov     eax, BLOCKED
.Lfailed:
    mov     [rsp + .LFRAME + FRAME_CODE], eax
    jump_if_python_may_be_called .Ltake_gil

    /* This thread must not wait for the GIL, so Python's main thread is told later. */
    mov     rax, [rsp + .LWORDS]
    mov     [rbx + TABLE_KERNEL], rax
    mov     esi, [rsp + .LFRAME + FRAME_CODE]
    jmp     .Ltell_later

.Ltake_gil:
    mov     dword ptr [rsp + .LFRAME + FRAME_TRIES], TRIES
    mov     dword ptr [rsp + .LFRAME + FRAME_IS_ANSWERED], 0
    mov     qword ptr [rsp + .LFRAME + FRAME_ERROR], 0
    call    [rbx + TABLE_TAKE_GIL]
    mov     [rsp + .LFRAME + FRAME_GIL], eax

.Lask_listener:
    lea     rdx, [rsp + .LFRAME]
    call_python TABLE_LISTENER
    test    rax, rax
    jnz     .Lreturned
    lea     rdi, [rsp + .LFRAME + FRAME_ERROR]
    lea     rsi, [rsp + .LFRAME + FRAME_ERROR + 8]
    lea     rdx, [rsp + .LFRAME + FRAME_ERROR + 16]
    call    [rbx + TABLE_FETCH_ERROR]
    dec     dword ptr [rsp + .LFRAME + FRAME_TRIES]
    jg      .Lask_listener
    jmp     .Lrelease_gil

.Lreturned:
    mov     rdi, rax
    call    [rbx + TABLE_DROP]
.Lrelease_gil:
    mov     edi, [rsp + .LFRAME + FRAME_GIL]
    call    [rbx + TABLE_RELEASE_GIL]
    cmp     dword ptr [rsp + .LFRAME + FRAME_TRIES], TRIES
    je      .Lanswered
    xor     esi, esi                            /* The listener has kept an exception to raise. */

.Ltell_later:                                   /* The code is in esi. */
    lea     rdi, [rip + .Lpending]
    call    [rbx + TABLE_ADD_PENDING_CALL]

.Lanswered:
    mov     eax, [rsp + .LFRAME + FRAME_CODE]
    jmp     .Lleave

    /* The pending call. Python's main thread makes it, with the GIL, and with the code in rdi. */
.Lpending:
    endbr64
    push    rbx
    mov     rbx, [rip + .Ltable_address]
    mov     rdx, rdi
    call_python TABLE_NOTICE
    mov     rdi, rax
    mov     eax, -1                             /* Returning -1 has Python raise the exception. */
    test    rdi, rdi
    jz      .Lpending_ends
    call    [rbx + TABLE_DROP]
    xor     eax, eax
.Lpending_ends:
    pop     rbx
    ret

    /* hook.py writes the table's address straight after the code. The padding is int3. */
    .balign 8, 0xcc
.Ltable_address:
