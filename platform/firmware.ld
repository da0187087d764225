/* The program! macro defines image_start. */
ENTRY(entry)

PHDRS {
    text PT_LOAD FLAGS(5);
    rodata PT_LOAD FLAGS(4);
    data PT_LOAD FLAGS(6);
}

SECTIONS {
    . = image_start;
    .text : { KEEP(*(.entry)) *(.text .text.*) } :text

    . = ALIGN(4096);
    .rodata : { rodata_start = .; *(.rodata .rodata.* .data.rel.ro .data.rel.ro.*) } :rodata
    .got : { *(.got .got.*) } :rodata

    . = ALIGN(4096);
    .data : { data_start = .; *(.data .data.*) } :data
    .bss : { *(.bss .bss.*) } :data

    /DISCARD/ : { *(.eh_frame .eh_frame_hdr .comment .note .note.*) }
}
