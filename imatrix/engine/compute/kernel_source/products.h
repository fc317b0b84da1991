/* Rows times a weight that stays in its file's type, and is converted a block at a time. */

/* A block of BLOCK rows x DEPTH words of the weight stays in the second-level cache. */
#define DEPTH 1024
#define BLOCK 64
#define FEW 48 /* So few rows are themselves in that cache, and take the weight a panel at a time. */
#define STAGED (DEPTH + 16) /* Words between rows, such that they fall into different sets. */
#define WIDENED 256 /* Columns that become floats together. Every type's blocks divide it. */
#ifdef GROUP
#define SCALES(columns) DIVIDE_UP(columns, GROUP)
#else
#define SCALES(columns) 0
#endif

/* `unit` values take `unit_bytes`. Without `widen` they are floats, or BF16 for the arithmetics of
 * 16 bits, or Q8_0 for that of 8. */
typedef struct {
    const char *data;
    int64_t stride, features, length, unit, unit_bytes;
    widen_row widen;
} weight;

/* Matrix m lies at offsets[m], and takes x[inputs[i]] to y[outputs[i]] for i from bounds[m] on. */
typedef struct {
    const int64_t *offsets, *bounds, *inputs, *outputs;
    int64_t matrices;
} routing;

typedef struct {
    word panels[BLOCK * DEPTH], staged[LANES * STAGED];
    float scales[BLOCK * DEPTH / 8];
} workspace;

EXPORT int64_t scratch_bytes(void) { return 64 + sizeof(workspace); }

#ifdef INT8
INLINE uint16_t half_bits(const char *from) {
    uint16_t half;
    memcpy(&half, from, 2);
    return half;
}

INLINE floats from_half(words half) {
    floats size = (floats)((half & 0x7fff) << 13) * 0x1p112f;
    return (floats)((words)size | (half & 0x8000) << 16 | ((words)(size > 65504.f) & 0x7f800000));
}

/* Q8_0's blocks are a scale in half precision and 32 codes, which need only be laid down. */
INLINE void pack_ready(const char *row[LANES], int64_t columns, word *staged, word *panel, float *scales) {
#if LANES <= 8 /* A block's codes fill whole vectors. */
    for (int64_t g = 0; g < columns / GROUP; g++) {
        words halves, square[LANES];
        UNROLLED for (int r = 0; r < LANES; r++) halves[r] = half_bits(row[r] + 34 * g);
        *(floats *)(scales + g * WIDTH) = from_half(halves);
        UNROLLED for (int k = 0; k < 8; k += LANES, panel += LANES * WIDTH) {
            UNROLLED for (int r = 0; r < LANES; r++) square[r] = *(const words *)(row[r] + 34 * g + 2 + 4 * k);
            transpose(square);
            UNROLLED for (int r = 0; r < LANES; r++) *(words *)(panel + r * WIDTH) = square[r] ^ BIAS * 0x01010101u;
        }
    }
#else
    typedef uint8_t block __attribute__((vector_size(32), aligned(1), may_alias));
    int64_t depth = columns / PER_WORD;
    for (int r = 0; r < LANES; r++, staged += depth + 16) {
        for (int64_t g = 0; g < columns / GROUP; g++) {
            ((word *)scales)[g * WIDTH + r] = half_bits(row[r] + 34 * g);
            ((block *)staged)[g] = *(const block *)(row[r] + 34 * g + 2) ^ (uint8_t)BIAS;
        }
        row[r] = (const char *)staged;
    }
    for (int64_t g = 0; g < columns / GROUP; g++)
        *(floats *)(scales + g * WIDTH) = from_half(*(words *)(scales + g * WIDTH));
    pack(row, depth, panel);
#endif
}
#endif

/* Turns some columns of LANES rows into columns of a panel, and of its scales. */
static void pack_lanes(const weight *w, const char *row[LANES], int64_t columns, word *staged,
                       word *panel, float *scales) {
#ifdef INT8
    if (!w->widen) {
        pack_ready(row, columns, staged, panel, scales);
        return;
    }
#endif
    int64_t bytes = WIDENED / w->unit * w->unit_bytes;
    for (int64_t k0 = 0; k0 < columns; k0 += WIDENED) {
        int64_t some = MIN(WIDENED, columns - k0);
        const char *part[LANES];
        for (int r = 0; r < LANES; r++) {
            part[r] = row[r];
            row[r] += bytes;
            if (!w->widen) continue;
            w->widen(part[r], (float *)staged + r * (WIDENED + 16), some);
            part[r] = (const char *)(staged + r * (WIDENED + 16));
        }
#ifdef GROUP
        for (int64_t k = k0; k < k0 + some; k += GROUP) {
            floats *scale = (floats *)(scales + k / GROUP * WIDTH);
            word *codes = panel + k / PER_WORD * WIDTH;
#ifdef INT16
            if (!w->widen && w->unit_bytes == 2) *scale = narrow_lanes(2, part, some, codes, WIDTH);
            else
#endif
                *scale = narrow_lanes(1, part, MIN(GROUP, some), codes, WIDTH);
            for (int r = 0; r < LANES; r++) part[r] += 4 * GROUP;
        }
#else
        pack(part, some / PER_WORD, panel + k0 / PER_WORD * WIDTH);
#endif
    }
}

/* Turns some columns of `height` rows into panels. The last row again fills the last panel. */
static void pack_rows(const weight *w, const char *rows, int64_t height, int64_t columns,
                      word *staged, word *panels, float *scales) {
    for (int64_t n = 0; n < ROUND_UP(height); n += LANES) {
        const char *row[LANES];
        for (int r = 0; r < LANES; r++) row[r] = rows + MIN(n + r, height - 1) * w->stride;
        int64_t first = n / WIDTH * WIDTH;
        pack_lanes(w, row, columns, staged, panels + first * (columns / PER_WORD) + n % WIDTH,
                   scales + first * SCALES(columns) + n % WIDTH);
    }
}

/* Features [first, last) of each matrix, by rows that `narrow` has made unless they are floats.
 *
 * Rows are gathered and scattered in place. Strides are in bytes. With `add`, y keeps what it has.
 */
EXPORT
void multiply(const weight *w, const routing *r, int64_t first, int64_t last,
              const char *x, int64_t x_stride, char *y, int64_t y_stride, int add, char *scratch) {
    workspace *space = ALIGNED(scratch);
#ifdef GROUP
    int64_t unit = MAX(w->unit, GROUP);
#else
    int64_t unit = MAX(w->unit, PER_WORD);
#endif
    int64_t units = DIVIDE_UP(w->length, unit), slices = DIVIDE_UP(units, DEPTH * PER_WORD / unit);
    int64_t step = DIVIDE_UP(units, slices) * unit;

    for (int64_t matrix = 0; matrix < r->matrices; matrix++) {
        int64_t begin = r->bounds[matrix], end = r->bounds[matrix + 1];
        int64_t block = end - begin > FEW ? BLOCK : WIDTH;
        for (int64_t n0 = first; n0 < last && begin < end; n0 += block) {
            int64_t height = MIN(block, last - n0);
            const char *rows = w->data + r->offsets[matrix] + n0 * w->stride;
            int64_t calls = DIVIDE_UP(end - begin, TOKENS) * DIVIDE_UP(height, WIDTH);
            batch b = {.ahead = rows + height * w->stride};
            b.pace = MIN(64, DIVIDE_UP(block * w->stride, calls * (w->length / PER_WORD)));
            for (int64_t k0 = 0; k0 < w->length; k0 += step) {
                int64_t columns = MIN(step, w->length - k0), depth = columns / PER_WORD;
                pack_rows(w, rows + k0 / w->unit * w->unit_bytes, height, columns, space->staged,
                          space->panels, space->scales);
                for (int64_t m = begin; m < end; m += TOKENS) {
                    b.tokens = MIN(TOKENS, end - m);
                    for (int t = 0; t < b.tokens; t++) {
                        const word *row = (const word *)(x + r->inputs[m + t] * x_stride);
                        b.x[t] = row + k0 / PER_WORD;
                        b.y[t] = (float *)(y + r->outputs[m + t] * y_stride) + n0;
#ifdef GROUP
                        b.groups[t] = (const group *)(row + w->length / PER_WORD) + k0 / GROUP;
#endif
                    }
                    for (int64_t n = 0; n < height; n += WIDTH)
                        tiles(&b, space->panels + n * depth, space->scales + n * SCALES(columns),
                              depth, n, height - n, add || k0 > 0);
                }
            }
        }
    }
}

#ifdef GROUP
#define CHECKED_ROWS 3
#define CHECKED_FEATURES 16

/* The largest relative error of `multiply`'s results against float32, over a sample of them.
 *
 * An outlier coarsens its group's scale, so each matrix's row with the largest scale is among those
 * that are checked. `widened` has room for a row.
 */
EXPORT
float largest_error(const weight *w, const routing *r, const char *narrowed, const char *x,
                    int64_t x_stride, const char *y, int64_t y_stride, float *widened) {
    float worst = 0;
    for (int64_t matrix = 0; matrix < r->matrices; matrix++) {
        int64_t begin = r->bounds[matrix], end = r->bounds[matrix + 1];
        int64_t checked[CHECKED_ROWS] = {begin, begin, end - 1};
        float top = 0, gaps[CHECKED_ROWS] = {0}, sizes[CHECKED_ROWS] = {0};
        for (int64_t m = begin; m < end; m++) {
            const char *row = narrowed + r->inputs[m] * narrow_bytes(w->length);
            const group *groups = (const group *)((const code *)row + w->length);
            for (int64_t g = 0; g * GROUP < w->length; g++)
                if (groups[g].scale > top) top = groups[g].scale, checked[1] = m;
        }
        /* The last features, whose weights are still in the cache if any are. */
        for (int64_t n = MAX(0, w->features - CHECKED_FEATURES); n < w->features && begin < end; n++) {
            w->widen(w->data + r->offsets[matrix] + n * w->stride, widened, w->length);
            for (int i = 0; i < CHECKED_ROWS; i++) {
                float exact = dot(widened, (const float *)(x + r->inputs[checked[i]] * x_stride), w->length);
                float gap = ((const float *)(y + r->outputs[checked[i]] * y_stride))[n] - exact;
                gaps[i] += gap * gap, sizes[i] += exact * exact;
            }
        }
        for (int i = 0; i < CHECKED_ROWS; i++) {
            if (isnan(gaps[i])) return INFINITY;
            /* Some tokens have results of nearly nothing, so an ordinary one's is the least. */
            float size = MAX(sizes[i], sizes[CHECKED_ROWS - 1]);
            if (gaps[i] > worst * size) worst = gaps[i] / size;
        }
    }
    return sqrtf(worst);
}
#endif
