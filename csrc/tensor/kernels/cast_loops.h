/* The cast loops of a vector tier. Its file first defines GROUP, and narrow_group and widen_group,
 * which convert GROUP values or decline. Processors and libraries disagree on NaN bits, so groups
 * with a NaN go to the portable tier, as does the tail. */
#ifndef LK_TENSOR_KERNELS_CAST_LOOPS_H
#define LK_TENSOR_KERNELS_CAST_LOOPS_H

LK_VECTOR_INLINE void cast(const char *src, char *dst, size_t count, lk_narrow type, bool widens) {
    const size_t src_size = widens ? lk_format_of(type).bytes : 4;
    const size_t dst_size = widens ? 4 : lk_format_of(type).bytes;
    const lk_cast_kernel portable =
        widens ? lk_portable_kernels.widen[type] : lk_portable_kernels.narrow[type];
    while (count > 0) {
        while (count >= GROUP &&
               (widens ? widen_group(src, dst, type) : narrow_group(src, dst, type))) {
            src += GROUP * src_size;
            dst += GROUP * dst_size;
            count -= GROUP;
        }
        const size_t left_over = count < GROUP ? count : GROUP;
        portable(src, dst, left_over);
        src += left_over * src_size;
        dst += left_over * dst_size;
        count -= left_over;
    }
}

LK_VECTOR_INLINE void narrow(const char *src, char *dst, size_t count, lk_narrow type) {
    cast(src, dst, count, type, false);
}

LK_VECTOR_INLINE void widen(const char *src, char *dst, size_t count, lk_narrow type) {
    cast(src, dst, count, type, true);
}

#define LK_CAST_CODE LK_VECTOR_CODE
LK_DEFINE_CASTS(narrow)
LK_DEFINE_CASTS(widen)

#endif
