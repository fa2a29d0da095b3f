/* QEMU's mps2-an386, cut down to the memory of a typical Cortex-M4 part. */
MEMORY {
  FLASH (rx) : ORIGIN = 0x00000000, LENGTH = 512K
  RAM (rw)   : ORIGIN = 0x20000000, LENGTH = 128K
}

ENTRY(on_reset)

SECTIONS {
  .text : {
    KEEP(*(.vectors))
    *(.text .text.* .rodata .rodata.*)
    KEEP(*(.init))
    KEEP(*(.fini))
  } > FLASH
  .ARM.exidx : { *(.ARM.exidx*) } > FLASH
  .init_array (READONLY) : {
    __init_array_start = .;
    KEEP(*(.init_array*))
    __init_array_end = .;
  } > FLASH
  .fini_array (READONLY) : { KEEP(*(.fini_array*)) } > FLASH

  /* The bundle reads its weights from here; nothing copies them. */
  .weights : { *(.weights) } > FLASH

  .data : {
    data_start = .;
    *(.data .data.*)
    data_end = .;
  } > RAM AT > FLASH
  data_in_flash = LOADADDR(.data);

  .bss (NOLOAD) : {
    __bss_start__ = .;
    *(.bss .bss.* COMMON)
    __bss_end__ = .;
  } > RAM

  end = .;  /* where the C library's heap starts */
  __end__ = .;
  stack_top = ORIGIN(RAM) + LENGTH(RAM);
}
