/* Puts together the code that every process runs: to start, to fork, to exec, to end, and to pass a call on a file by.
 *
 * The kernel maps 64 KiB of a library at each page fault, and again in each forked child. Strewn over the whole text,
 * this code would take forty faults for each program that a shell starts. A name that is missing here costs one fault. */
SECTIONS {
    .plt : { *(.plt) }
    .text.startup : {
        *crtbegin*(.text)
        *libc_nonshared.a:*(.text .text.*)
        *(.text*tasio_interpose* .text*late_bound* .text*CONSTRUCTOR* .text*before_exec* .text*4hook*)

        *(.text.open .text.close .text.read .text.write .text.fstat .text.sigaction .text.__register_atfork)
        *(.text.memcpy .text.memmove .text.free .text.realloc .text.__rust_* .text*__rustc*)
        *(.text.exec* .text.vfork .text.wait* .text.tasio_*)

        *(.text*tasio_sock5start* .text*tasio_sock4fork* .text*tasio_sock7signals* .text*tasio_sock8deferred*)
        *(.text*open_sockets* .text*adopt_inherited* .text*forget_stale* .text*leave_all* .text*takeover..Switching*)
        *(.text*tasio_client*Fork* .text*tasio_client*Inheritance* .text*Client9configure* .text*forget_listed*)
        *(.text*tasio_control9discovery* .text*tasio_control5lease*)

        *(.text*tasio_zio5start* .text*tasio_zio*_fork* .text*tasio_zio*in_parent* .text*tasio_zio*in_child*)
        *(.text*tasio_zio7signals* .text*tasio_zio7exports6copies* .text*tasio_zio3sys* .text*tasio_zio*Pause*)
        *(.text*tasio_zio7persist5calls6finish* .text*tasio_zio7persist9directory* .text*unpin_at_exit*)
        *(.text*note_malloc_settings* .text*mark_input* .text*effect_of* .text*Effect6around* .text*is_logged*)

        *(.text*sync*once* .text*FnOnce9call_once* .text*ARGV_INIT_ARRAY* .text*portable_atomic* .text*xgetbv*)
        *(.text*c_str* .text*converts9from_utf8* .text*trim_matches* .text*raw_vec* .text*foldhash*seed*)
        *(.text*3std3env* .text*3std3sys3env* .text*3std4path* .text*3std3sys4path* .text*Timespec*)
        *(.text*Map$LT$*try_fold* .text*Iterator8try_fold* .text*RawTable*Drop* .text*IntoIter*Drop*)
        *(.text*from_iter_in_place* .text*SpecFromIterNested*)
    }
} INSERT BEFORE .text;

/* These are used only on a processor without 16-byte atomics, and would part the small statics. */
SECTIONS {
    .bss.rare : { *(.bss*portable_atomic*LOCKS*) }
} INSERT AFTER .bss;
