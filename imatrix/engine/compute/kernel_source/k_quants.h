/* The K types, Q4_0 and Q5_0 with importances: ggml's search for scales, on a block in each lane.
 *
 * The bytes must be ggml's, so every sum and product is taken in the order that ggml takes it, and
 * this is compiled without fused multiply-adds. A lane whose numbers leave the ordinary range is
 * marked `odd`, and its block goes to ggml itself: releases differ in just those cases.
 */
#define BLOCK 256
#define MOST_GROUPS 16
#define SMALL_BLOCK 32
#define MOST_BYTES 210
#define ROUNDABLE 4e6f

typedef struct {
    size_t (*encode)(int, const float *, void *, int64_t, int64_t, int64_t, const float *);
    uint16_t (*to_half)(float);
    float (*from_half)(uint16_t);
} ggml_functions;

/* A value is `scale` times its code, less `offset`. */
typedef struct { floats scale, offset, weight; } line;

INLINE floats all(float x) { return (floats){0} + x; }
INLINE floats where(ints mask, floats yes, floats no) {
    return (floats)((mask & (ints)yes) | (~mask & (ints)no));
}
INLINE floats whole(floats x) { return (x + 0x1.8p23f) - 0x1.8p23f; }
INLINE floats at_most(floats x, float top) { return where(x < top, x, all(top)); }
INLINE floats code_of(floats x, float top) { return whole(at_most(where(x > 0, x, all(0)), top)); }
INLINE floats magnitude(floats x) { return (floats)((ints)x & INT32_MAX); }
INLINE ints unroundable(floats x) { return ~(magnitude(x) < ROUNDABLE); }
INLINE ints as_ints(floats x) { return __builtin_convertvector(x, ints); }

INLINE floats line_error(int n, const floats *x, const floats *w, const floats *codes,
                         floats scale, floats base) {
    floats error = {0};
    for (int i = 0; i < n; i++) {
        floats miss = scale * codes[i] + base - x[i];
        error += w[i] * (miss * miss);
    }
    return error;
}

/* Tries 37 spacings of the codes, and fits a line to each by weighted least squares. */
static line fit_line(int n, float top, const floats *x, const floats *w, ints *odd) {
    floats lowest = x[0], highest = x[0], total = w[0], moment = w[0] * x[0], codes[32];
    for (int i = 1; i < n; i++) {
        lowest = where(x[i] < lowest, x[i], lowest);
        highest = where(x[i] > highest, x[i], highest);
        total += w[i];
        moment += w[i] * x[i];
    }
    floats base = where(lowest > 0, all(0), lowest), density = top / (highest - base);
    floats scale = 1 / density;
    *odd |= unroundable(density * (highest - base));
    for (int i = 0; i < n; i++) codes[i] = code_of(density * (x[i] - base), top);
    floats least = line_error(n, x, w, codes, scale, base);

    for (int trial = 0; trial < 37; trial++) {
        density = (-0.9f + 0.05f * trial + top) / (highest - base);
        *odd |= unroundable(density * (lowest - base));
        floats linear = {0}, square = {0}, cross = {0};
        for (int i = 0; i < n; i++) {
            codes[i] = code_of(density * (x[i] - base), top);
            floats weighted = w[i] * codes[i];
            linear += weighted;
            square += weighted * codes[i];
            cross += weighted * x[i];
        }
        floats determinant = total * square - linear * linear;
        floats slope = (total * cross - moment * linear) / determinant;
        floats intercept = (square * moment - linear * cross) / determinant;
        slope = where(intercept > 0, cross / square, slope);
        intercept = where(intercept > 0, all(0), intercept);
        floats error = line_error(n, x, w, codes, slope, intercept);
        ints better = (determinant > 0) & (error < least);
        least = where(better, error, least);
        scale = where(better, slope, scale);
        base = where(better, intercept, base);
    }
    return (line){scale, -base, total};
}

INLINE floats unit_error(int n, float top, const floats *x, const floats *w, floats density) {
    floats error = {0}, unit = 1 / density;
    for (int i = 0; i < n; i++) {
        floats miss = x[i] - unit * at_most(whole(density * x[i]), top);
        error += w[i] * miss * miss;
    }
    return error;
}

/* Writes a block's scales, or its offsets, as multiples of the unit that it returns. */
static floats fit_unit(int n, float top, const floats *x, const floats *w, floats *codes,
                       ints *odd) {
    floats highest = {0}, cross = {0}, square = {0};
    for (int i = 0; i < n; i++) {
        highest = where(x[i] > highest, x[i], highest);
        *odd |= ~((x[i] >= 0) & (x[i] < 1e9f));
    }
    *odd |= highest < 1e-12f;
    floats density = top / highest, least = unit_error(n, top, x, w, density);
    for (int trial = -4; trial <= 4; trial++) {
        floats other = (0.1f * trial + top) / highest, error = unit_error(n, top, x, w, other);
        density = where(error < least, other, density);
        least = where(error < least, error, least);
    }
    for (int i = 0; i < n; i++) {
        codes[i] = at_most(whole(density * x[i]), top);
        cross += w[i] * x[i] * codes[i];
        square += w[i] * codes[i] * codes[i];
    }
    /* Five times over, each code moves to where the others' fit would have it, if that helps. */
    for (int turn = 0; turn < 5 * n; turn++) {
        int i = turn % n;
        floats new_cross = cross - w[i] * x[i] * codes[i];
        floats new_square = square - w[i] * codes[i] * codes[i];
        floats wanted = x[i] * new_square / new_cross, moved = at_most(whole(wanted), top);
        ints may = (new_cross > 0) & (new_square > 0);
        *odd |= may & unroundable(wanted);
        new_cross += w[i] * x[i] * moved;
        new_square += w[i] * moved * moved;
        may &= (moved != codes[i]) & (new_cross * new_cross * square > cross * cross * new_square);
        codes[i] = where(may, moved, codes[i]);
        cross = where(may, new_cross, cross);
        square = where(may, new_square, square);
    }
    *odd |= ~(square > 0);
    return cross / square;
}

/* Rounds to float16, whose two bytes it stores. */
static floats halved(floats x, ints *bytes, const ggml_functions *ggml) {
    for (int lane = 0; lane < LANES; lane++) {
        uint16_t half = ggml->to_half(x[lane]);
        bytes[0][lane] = half & 255;
        bytes[1][lane] = half >> 8;
        x[lane] = ggml->from_half(half);
    }
    return x;
}

/* Puts `width` bits of each code, from bit `from` on, into rows of 32 bytes. */
static void pack(const ints *codes, int from, int width, ints *bytes) {
    int per_byte = 8 / width;
    for (int i = 0; i < BLOCK; i++) {
        int row = i / 32;
        ints bits = (codes[i] >> from) & ((1 << width) - 1);
        bytes[row / per_byte * 32 + i % 32] |= bits << (row % per_byte * width);
    }
}

static floats spread_of(float factor, const floats *x) {
    floats sum = {0};
    for (int i = 0; i < BLOCK; i++) sum += x[i] * x[i];
    return factor * sum / BLOCK;
}

static void favour_large(int n, floats spread, const floats *x, floats *w) {
    for (int i = 0; i < n; i++) {
        floats root = spread + x[i] * x[i];
        for (int lane = 0; lane < LANES; lane++) root[lane] = sqrtf(root[lane]);
        w[i] *= root;
    }
}

/* Each encoder fills `bytes`, which start as zeros, and returns the lanes that are odd. */
static ints with_offsets(int bits, const floats *x, floats *w, ints *bytes,
                         const ggml_functions *ggml) {
    int groups = bits == 2 ? 16 : 8, n = BLOCK / groups;
    float top = (1 << bits) - 1, top_of_scales = bits == 2 ? 15 : 63;
    ints odd = {0}, codes[BLOCK];
    favour_large(BLOCK, spread_of(bits == 2 ? 1 : 2, x), x, w);

    floats scales[MOST_GROUPS], offsets[MOST_GROUPS], weights[MOST_GROUPS];
    floats scale_codes[MOST_GROUPS], offset_codes[MOST_GROUPS];
    for (int g = 0; g < groups; g++) {
        line fitted = fit_line(n, top, x + g * n, w + g * n, &odd);
        scales[g] = fitted.scale, offsets[g] = fitted.offset, weights[g] = fitted.weight;
    }
    ints *units = bytes + (bits == 2 ? 80 : 0);
    floats scale_unit = fit_unit(groups, top_of_scales, scales, weights, scale_codes, &odd);
    floats offset_unit = fit_unit(groups, top_of_scales, offsets, weights, offset_codes, &odd);
    scale_unit = halved(scale_unit, units, ggml);
    offset_unit = halved(offset_unit, units + 2, ggml);

    for (int g = 0; g < groups; g++) {
        floats scale = scale_unit * scale_codes[g], offset = offset_unit * offset_codes[g];
        for (int i = g * n; i < (g + 1) * n; i++) {
            floats exact = (x[i] + offset) / scale;
            odd |= unroundable(exact); /* As when the scale is zero. */
            codes[i] = as_ints(code_of(exact, top));
        }
        ints s = as_ints(code_of(scale_codes[g], top_of_scales));
        ints o = as_ints(code_of(offset_codes[g], top_of_scales));
        if (bits == 2) {
            bytes[g] = s | o << 4;
        } else if (g < 4) {
            bytes[4 + g] = s, bytes[8 + g] = o;
        } else { /* The last four groups lend their high bits to the first four's bytes. */
            bytes[g] |= s >> 4 << 6, bytes[4 + g] |= o >> 4 << 6;
            bytes[8 + g] = (s & 15) | (o & 15) << 4;
        }
    }
    if (bits == 5) pack(codes, 4, 1, bytes + 16);
    pack(codes, 0, MIN(bits, 4), bytes + (bits == 5 ? 48 : 16));
    return odd;
}

/* The types without offsets have levels from -half to half - 1. */
INLINE floats level_of(floats x, float half) {
    return whole(at_most(where(x > -half, x, all(-half)), half - 1));
}

/* The value that is furthest from zero. */
static floats extreme(int n, const floats *x, ints *odd) {
    floats found = {0};
    for (int i = 0; i < n; i++) {
        found = where(magnitude(x[i]) > magnitude(found), x[i], found);
        *odd |= ~(magnitude(x[i]) < 1e9f);
    }
    *odd |= magnitude(found) < 1e-12f;
    return found;
}

/* Tries 19 spacings of the levels, and fits a scale to each. `density` gives the best one's levels. */
static floats fit_scale(int n, float half, const floats *x, const floats *w, floats *density,
                        ints *odd) {
    floats furthest = extreme(n, x, odd), scale = {0}, best = {0};
    for (int turn = 0; turn < 19; turn++) {
        int trial = turn == 0 ? 0 : turn < 10 ? turn - 10 : turn - 9;
        floats tried = -(half + 0.1f * trial) / furthest, cross = {0}, square = {0};
        for (int i = 0; i < n; i++) {
            floats level = level_of(tried * x[i], half);
            cross += w[i] * x[i] * level;
            square += w[i] * level * level;
        }
        ints better = (square > 0) & (cross * cross > best * square);
        if (turn == 0) {
            *odd |= ~(square > 0);
            better = ~(ints){0};
        }
        scale = where(better, cross / square, scale);
        best = where(better, scale * cross, best);
        *density = where(better, tried, *density);
    }
    return scale;
}

/* Q4_0 and Q5_0. The spread is that of the block's whole row. */
static ints small_blocks(int bits, floats spread, const floats *x, floats *w, ints *bytes,
                         const ggml_functions *ggml) {
    float half = 1 << (bits - 1);
    ints odd = {0}, *low = bytes + (bits == 5 ? 6 : 2);
    floats density = {0};
    favour_large(SMALL_BLOCK, spread, x, w);
    halved(fit_scale(SMALL_BLOCK, half, x, w, &density, &odd), bytes, ggml);
    for (int i = 0; i < SMALL_BLOCK; i++) {
        ints code = as_ints(level_of(density * x[i], half) + half);
        low[i % 16] |= (code & 15) << (i / 16 * 4);
        if (bits == 5) bytes[2 + i / 8] |= code >> 4 << i % 8;
    }
    return odd;
}

/* Q3_K and Q6_K, which have 16 groups of 16. */
static ints without_offsets(int bits, const floats *x, floats *w, ints *bytes,
                            const ggml_functions *ggml) {
    float half = 1 << (bits - 1);
    ints odd = {0}, codes[BLOCK];
    floats scales[16], weights[16] = {{0}}, density = {0}, unit;
    if (bits == 3) favour_large(BLOCK, spread_of(2, x), x, w);
    for (int i = 0; i < BLOCK; i++) weights[i / 16] += w[i];
    for (int g = 0; g < 16; g++) scales[g] = fit_scale(16, half, x + 16 * g, w + 16 * g, &density, &odd);
    if (bits == 3) {
        unit = halved(fit_scale(16, 32, scales, weights, &density, &odd), bytes + 108, ggml);
    } else {
        density = -128 / extreme(16, scales, &odd);
        unit = halved(1 / density, bytes + 208, ggml);
    }

    for (int g = 0; g < 16; g++) {
        floats multiple = level_of(density * scales[g], bits == 3 ? 32 : 128);
        for (int i = 16 * g; i < 16 * (g + 1); i++) {
            floats exact = x[i] / (unit * multiple);
            odd |= unroundable(exact);
            codes[i] = as_ints(level_of(exact, half) + half);
        }
        if (bits == 3) {
            ints s = as_ints(multiple + 32);
            bytes[96 + g % 8] |= (s & 15) << (g / 8 * 4);
            bytes[104 + g % 4] |= s >> 4 << (g / 4 * 2);
        } else {
            bytes[192 + g] = as_ints(multiple) & 255;
        }
    }
    if (bits == 3) {
        pack(codes, 2, 1, bytes);
        pack(codes, 0, 2, bytes + 32);
    } else {
        for (int i = 0; i < BLOCK; i++) bytes[i / 128 * 64 + i % 64] |= (codes[i] & 15) << (i / 64 % 2 * 4);
        pack(codes, 4, 2, bytes + 128);
    }
    return odd;
}

static float mean_square(int64_t n, const float *x) {
    float sum = 0;
    for (int64_t i = 0; i < n; i++) sum += x[i] * x[i];
    return sum / n;
}

/* Encodes `count` blocks of `size`, `per_row` to a row. Returns how many of them ggml encoded. */
EXPORT int64_t encode_k(int type, int bits, int size, int64_t block_bytes, int64_t count,
                        int64_t per_row, const float *values, const float *importance,
                        uint8_t *data, const ggml_functions *ggml) {
    const int is_small = size == SMALL_BLOCK;
    const int64_t together = is_small ? per_row : 1; /* The fewest blocks that ggml can take. */
    int64_t handed_over = 0, done = 0;
    float row_spread = 0;
    for (int64_t first = 0; first < count; first += LANES) {
        floats x[BLOCK], w[BLOCK], spread;
        ints bytes[MOST_BYTES], odd;
        memset(bytes, 0, block_bytes * sizeof(ints));
        for (int lane = 0; lane < LANES; lane++) {
            int64_t block = MIN(first + lane, count - 1), column = block % per_row * size;
            if (is_small && !column) row_spread = mean_square(per_row * size, values + block * size);
            spread[lane] = row_spread;
            for (int i = 0; i < size; i++) {
                x[i][lane] = values[block * size + i];
                w[i][lane] = importance[column + i];
            }
        }
        if (is_small) odd = small_blocks(bits, spread, x, w, bytes, ggml);
        else if (bits % 3) odd = with_offsets(bits, x, w, bytes, ggml);
        else odd = without_offsets(bits, x, w, bytes, ggml);
        for (int64_t block = first; block < MIN(first + LANES, count); block++) {
            if (block < done) continue;
            if (odd[block - first]) {
                int64_t start = block - block % together;
                uint8_t *into = data + start * block_bytes;
                const float *its = importance + start % per_row * size;
                ggml->encode(type, values + start * size, into, 0, 1, together * size, its);
                handed_over += together;
                done = start + together;
            } else {
                for (int i = 0; i < block_bytes; i++) data[block * block_bytes + i] = bytes[i][block - first];
            }
        }
    }
    return handed_over;
}
