/* The wrapper of dlsym and cuGetProcAddress for aarch64. hook.py gives the steps as pseudocode.
 * Run scripts/assemble-hook after any change.
 */
.include "hook_layout.inc"

/* The stack, as offsets from sp, past the saved x29 and x30. */
.equ .LPLACE, 16                                /* Where cuGetProcAddress puts the address. */
.equ .LRESULT, 24

.text
    ldr     x17, .Ltable_address
    ldr     x16, [x17, LOOKUP_FUNCTION]
    ldr     x9, [x17, LOOKUP_HANDLE]
    cbz     x9, .Lwrap
    cmp     x9, x0
    b.eq    .Lwrap
    br      x16                                 /* dlsym goes by its caller, so it must see that. */

.Lwrap:
    stp     x29, x30, [sp, -32]!
    mov     x29, sp
    add     x10, sp, .LRESULT
    cmp     x9, 0
    csel    x10, x1, x10, eq                    /* x10 is now the place of the address. */
    str     x10, [sp, .LPLACE]
    blr     x16
    str     x0, [sp, .LRESULT]
    ldr     x10, [sp, .LPLACE]
    ldr     x11, [x10]
    ldr     x17, .Ltable_address
    ldr     x9, [x17, LOOKUP_PAIRS]

.Lnext_pair:
    ldp     x12, x13, [x9], 16
    cbz     x12, .Lleave
    cmp     x12, x11
    b.ne    .Lnext_pair
    str     x13, [x10]

.Lleave:
    ldr     x0, [sp, .LRESULT]
    ldp     x29, x30, [sp], 32
    ret

    /* hook.py writes the table's address straight after the code. */
    .balign 8, 0
.Ltable_address:
