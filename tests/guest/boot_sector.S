# The whole of the guests' image. It prints this report on the first serial port, all in hex, and halts:
#
#   boot TIME             the CPU's clock, which tells one boot from another
#   pci ADDRESS ID        each function on any bus, as the configuration port and its first register give them
#   echo WRITTEN READ     after each mtty, whose serial port loops back
#   end

	.code16
	.set SERIAL, 0x3f8
	.set CONFIG_ADDRESS, 0xcf8
	.set CONFIG_DATA, 0xcfc
	.set MTTY, 0x32534348
	.set ENABLE, 0x80000000

	.globl _start
_start:	cli
	cld
	xor %ax, %ax
	mov %ax, %ds
	mov %ax, %ss
	mov $0x7c00, %sp
	mov $boot, %si
	call text
	rdtsc
	mov %eax, %edi			# kept, as the source of the byte to write
	call number
	mov $ENABLE, %ebp		# the function in hand

function:
	mov $0, %al
	call register
	cmp $-1, %eax
	je absent
	push %eax
	mov $pci, %si
	call text
	mov %ebp, %eax
	call number
	mov (%esp), %eax
	call number
	pop %eax
	cmp $MTTY, %eax
	jne next

	mov $0x10, %al			# the first base address register
	call register
	and $0xfffc, %ax
	mov %ax, %dx
	mov %edi, %eax
	shr $16, %eax
	and $0x3f, %eax			# neither 0 nor 0xff, which a dead port would give too
	or $0x40, %al
	out %al, %dx
	push %dx
	push %eax
	mov $echo, %si
	call text
	pop %eax
	call number
	pop %dx
	xor %eax, %eax
	in %dx, %al
	call number
	jmp next

absent:	test $0x700, %bp		# a slot without function 0 is empty
	jnz next
	or $0x700, %bp
next:	add $0x100, %ebp
	cmp $ENABLE + 0x1000000, %ebp
	jb function
	mov $end, %si
	call text
halt:	hlt
	jmp halt

# Read the register at offset %al into %eax.
register:
	movzbl %al, %eax
	or %ebp, %eax
	mov $CONFIG_ADDRESS, %dx
	out %eax, %dx
	mov $CONFIG_DATA, %dx
	in %dx, %eax
	ret

# Print the string at %si.
text:	lodsb
	test %al, %al
	jz 1f
	call character
	jmp text
1:	ret

# Print a space and %eax.
number:	mov %eax, %ebx
	mov $' ', %al
	call character
	mov $8, %cx
1:	rol $4, %ebx
	mov %bx, %si
	and $15, %si
	mov digits(%si), %al
	call character
	loop 1b
	ret

# Print %al, once the port has room.
character:
	mov %al, %ah
	mov $SERIAL + 5, %dx
1:	in %dx, %al
	test $0x20, %al
	jz 1b
	mov %ah, %al
	mov $SERIAL, %dx
	out %al, %dx
	ret

boot:	.asciz "\nboot"
pci:	.asciz "\npci"
echo:	.asciz "\necho"
end:	.asciz "\nend\n"
digits:	.ascii "0123456789abcdef"

# Glance and Nova refuse a boot sector without a partition.
	.org 446
	.byte 0x80, 0, 2, 0, 0x83, 0, 2, 0
	.long 1, 1
	.org 510
	.word 0xaa55
