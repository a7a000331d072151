# A boot sector. For each disk but its own, it prints the first four bytes of sector 9 in hex on the first serial
# port, and then writes itself over that sector and the first. It leaves through QEMU's isa-debug-exit.
.code16
.globl _start
_start: xor %ax, %ax
        mov %ax, %ds
        mov %ax, %ss
        mov $0x7c00, %sp
disk:   mov $0x42, %ah
        mov $read, %si
        call bios
        jc done
        mov 0x8000, %ebx
        mov $8, %cx
        mov $0x3f8, %dx
digit:  rol $4, %ebx
        mov %bx, %si
        and $15, %si
        mov digits(%si), %al
        out %al, %dx
        loop digit
        mov $'\n', %al
        out %al, %dx
        mov $0x4300, %ax
        mov $first, %si
        call bios
        mov $0x4300, %ax
        mov $ninth, %si
        call bios
        incb drive
        jmp disk
done:   mov $2, %al  # QEMU exits with twice this, plus one
        out %al, $0xf4
bios:   mov drive, %dl
        int $0x13
        ret

drive:  .byte 0x81
digits: .ascii "0123456789abcdef"
# Disk address packets: their size, one sector, the buffer, and the sector's number.
read:   .word 16, 1, 0x8000, 0, 9, 0, 0, 0
first:  .word 16, 1, 0x7c00, 0, 0, 0, 0, 0
ninth:  .word 16, 1, 0x7c00, 0, 9, 0, 0, 0
.org 510
.word 0xaa55
