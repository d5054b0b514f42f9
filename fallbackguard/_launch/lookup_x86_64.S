/* The wrapper of dlsym and cuGetProcAddress for x86-64. hook.py gives the steps as pseudocode.
 * Run scripts/assemble-hook after any change.
 */
.intel_syntax noprefix
.include "hook_layout.inc"

.text
    endbr64
    mov     rax, [rip + .Ltable_address]
    mov     r10, [rax + LOOKUP_HANDLE]
    test    r10, r10
    jz      .Lwrap
    cmp     r10, rdi
    je      .Lwrap
    jmp     [rax + LOOKUP_FUNCTION]             /* dlsym goes by its caller, so it must see that. */

.Lwrap:
    push    rbx
    push    rsi                                 /* Where cuGetProcAddress puts the address. */
    push    rax                                 /* Room for the result. */
    mov     rbx, rax
    call    [rbx + LOOKUP_FUNCTION]
    mov     [rsp], rax
    mov     rcx, [rsp + 8]
    cmp     qword ptr [rbx + LOOKUP_HANDLE], 0
    cmovne  rcx, rsp                            /* rcx is now the place of the address. */
    mov     rdx, [rbx + LOOKUP_PAIRS]

.Lnext_pair:
    mov     rsi, [rdx]
    test    rsi, rsi
    jz      .Lleave
    add     rdx, 16
    cmp     rsi, [rcx]
    jne     .Lnext_pair
    mov     rsi, [rdx - 8]
    mov     [rcx], rsi

.Lleave:
    pop     rax
    pop     rsi
    pop     rbx
    ret

    /* hook.py writes the table's address straight after the code. The padding is int3. */
    .balign 8, 0xcc
.Ltable_address:
