/* Portable SIMD: vectors of LANES floats in the extension syntax that gcc and clang share on every
 * target, with partial loads and stores, reductions and int16 dot products. A "lane" here is one element
 * of a vector. */

#define NOINLINE static __attribute__((noinline))
#ifdef BUILD_QUICKLY /* with the sanitizers, all shapes unrolled take minutes to compile */
#define INLINE static inline
#define UNROLL
#else
#define INLINE static inline __attribute__((always_inline))
#define UNROLL _Pragma("GCC unroll 36")
#endif

/* Hides a value from the optimizer, which would otherwise precompute addresses from it and spill
 * registers. */
#define OPTIMIZATION_BARRIER(pointer) __asm__ volatile("" : "+r"(pointer))

typedef float Vector __attribute__((vector_size(4 * LANES)));
typedef int32_t IntVector __attribute__((vector_size(4 * LANES))); /* also what comparisons give */
typedef uint32_t UintVector __attribute__((vector_size(4 * LANES)));
typedef Vector UnalignedVector __attribute__((aligned(4), may_alias));

/* VECTOR_AT is the vector at any float address, as an lvalue. SPLAT broadcasts a scalar. KEEP_WHERE
 * zeroes the lanes where a comparison failed, and SELECT chooses per lane. */
#define VECTOR_AT(pointer) (*(UnalignedVector *)(pointer))
#define SPLAT(value) ((float)(value) - (Vector){0})
#define KEEP_WHERE(mask, x) ((Vector)((mask) & (IntVector)(x)))
#define SELECT(mask, yes, no) ((Vector)(((mask) & (IntVector)(yes)) | (~(mask) & (IntVector)(no))))
#define ABS(x) KEEP_WHERE(INT32_MAX, x)

enum { CACHE_LINE = 16 }; /* floats in a cache line */

/* Like the x86 instructions, MAX and MIN return `b` where either operand is NaN. */
#ifndef MAX
#define MAX(a, b) SELECT((a) > (b), a, b)
#define MIN(a, b) SELECT((a) < (b), a, b)
#endif

/* Variants with FMA define this explicitly, or a compiler might fuse it in only some microkernels. */
#ifndef MULTIPLY_ADD
#define MULTIPLY_ADD(a, b, c) ((a) * (b) + (c))
#endif

#ifndef ROUND
#define ROUND round_lanes

/* Rounds to the nearest integer, ties to even: adding 2^23 pushes the fraction out of the mantissa. */
INLINE Vector round_lanes(Vector x) {
    const Vector magic = (Vector)((IntVector)SPLAT(0x1p23f) | ((IntVector)x & INT32_MIN));
    return SELECT(ABS(x) < 0x1p23f, x + magic - magic, x);
}
#endif

/* DOT_INT16_PAIRS reads each 32-bit lane as two int16, and returns the sum of their two products (x86's
 * pmaddwd). */
#if defined(DOT_INT16_PAIRS) || defined(ADD_INT16_PAIRS)
#define HAS_INTEGER_MICROKERNEL 1
#else
#define HAS_INTEGER_MICROKERNEL 0
#define LOW_HALF(x) ((IntVector)((UintVector)(x) << 16) >> 16)
#define DOT_INT16_PAIRS(a, b) (LOW_HALF(a) * LOW_HALF(b) + ((IntVector)(a) >> 16) * ((IntVector)(b) >> 16))
#endif

INLINE Vector multiply_add(Vector a, Vector b, Vector sum) { return MULTIPLY_ADD(a, b, sum); }

/* The arithmetic of a microkernel. INT16_VNNI is only for processors that have VNNI. */
enum { FLOAT32, INT16_PAIRS, INT16_VNNI };
#ifdef FUSED_DOT_INT16_PAIRS
enum { BEST_INT16 = INT16_VNNI };
#else
enum { BEST_INT16 = INT16_PAIRS };
#endif

/* Returns `sum` plus the dot product of the int16 pairs in each lane. `a` and `b` are floats only by
 * type. */
INLINE IntVector accumulate_int16_pairs(const int kind, Vector a, Vector b, IntVector sum) {
#ifdef FUSED_DOT_INT16_PAIRS
    if (kind == INT16_VNNI) {
        FUSED_DOT_INT16_PAIRS(sum, a, b);
        return sum;
    }
#endif
#if defined(ADD_INT16_PAIRS)
    return ADD_INT16_PAIRS(sum, a, b);
#elif defined(ORDERED_ADD) /* forces the order: compilers would compute all products first, and spill */
    const IntVector products = (IntVector)DOT_INT16_PAIRS(a, b);
    ORDERED_ADD(sum, products);
    return sum;
#else
    return sum + (IntVector)DOT_INT16_PAIRS(a, b);
#endif
}

/* `load` and `store` move one vector of a row that has `count` floats left. Lanes beyond the row's end read
 * as zero and are not written. */
#ifdef MASK_OF
enum { HAS_MASKS = 1 };
INLINE Vector load(const float *src, Index count) { return LOAD_MASKED(src, MASK_OF(count)); }
INLINE void store(float *dst, Vector x, Index count) { STORE_MASKED(dst, x, MASK_OF(count)); }
#else
enum { HAS_MASKS = 0 };
INLINE Vector load(const float *src, Index count) {
    if (__builtin_expect(count >= LANES, 1)) return VECTOR_AT(src);
#ifdef LOAD_FIRST
    return LOAD_FIRST(src, count);
#else
    Vector x = {0};
    for (int lane = 0; lane < count; lane++) x[lane] = src[lane];
    return x;
#endif
}

INLINE void store(float *dst, Vector x, Index count) {
    if (__builtin_expect(count >= LANES, 1)) {
        VECTOR_AT(dst) = x;
    } else {
#ifdef STORE_FIRST
        STORE_FIRST(dst, x, count);
#else
        for (int lane = 0; lane < count; lane++) {
            OPTIMIZATION_BARRIER(dst);
            dst[lane] = x[lane];
        }
#endif
    }
}
#endif

/* Loops over a row of `count` floats, a vector at a time. It also declares `remaining`, the floats from
 * `i` to the row's end, to pass to `load` and `store`. */
#define FOR_EACH_VECTOR(i, count) \
    for (Index i = 0, remaining = (count); remaining > 0; i += LANES, remaining -= LANES)

/* Returns a mask of the first `count` lanes. */
INLINE IntVector first_lanes_mask(Index count) {
    IntVector lanes;
    UNROLL for (int lane = 0; lane < LANES; lane++) lanes[lane] = lane;
    return lanes < (int32_t)min_index(count, LANES);
}

typedef float Quad __attribute__((vector_size(16)));

/* A vector viewed as groups of four lanes. */
typedef union {
    Vector vector;
    Quad quads[LANES / 4];
} Quads;

INLINE float sum_lanes(Vector x) {
    Quads q = {x};
    Quad sum = q.quads[0];
    UNROLL for (int i = 1; i < LANES / 4; i++) sum += q.quads[i];
    return (sum[0] + sum[2]) + (sum[1] + sum[3]);
}

/* Returns the largest lane. */
INLINE float max_lane(Vector x) {
    UNROLL for (int half = LANES / 2; half > 0; half /= 2) {
        Vector other;
        UNROLL for (int lane = 0; lane < LANES; lane++) other[lane] = x[lane ^ half];
        x = MAX(x, other);
    }
    return x[0];
}

/* Copies `count` floats. Runs are short, so calls to memcpy and memset would cost more than the work. */
INLINE void copy_floats(float *dst, const float *src, Index count) {
    if (count < LANES) return store(dst, load(src, count), count);
    VECTOR_AT(dst) = VECTOR_AT(src);
    for (Index i = LANES; i + LANES < count; i += LANES) {
        OPTIMIZATION_BARRIER(dst); /* or the compiler turns the loop into memcpy */
        VECTOR_AT(dst + i) = VECTOR_AT(src + i);
    }
    VECTOR_AT(dst + count - LANES) = VECTOR_AT(src + count - LANES);
}

INLINE void zero_floats(float *dst, Index count) {
    FOR_EACH_VECTOR(i, count) store(dst + i, SPLAT(0), remaining);
}

/* INDEPENDENT promises that the next loop's arrays do not overlap. It is needed where they are too many for
 * the compiler to check at run time. */
#ifdef __clang__
#define INDEPENDENT _Pragma("clang loop vectorize(assume_safety)")
#else
#define INDEPENDENT _Pragma("GCC ivdep")
#endif
