/* Chooses a block's scales and codes with each weight's error passed on. A lane holds a row. */
#ifdef FLOAT32
#define LARGEST_BLOCK 256
#define MOST_BYTES 210
#define LARGEST_GROUP 32
#define TOGETHER 4 /* Candidates side by side, since each step waits for the last of its own. */

/* Numbers whose bits lie at `places`, lowest first. One that is stored as n stands for
 * unit * ((n ^ flip) - zero), with the unit in half precision at the byte `unit`. If there are 15
 * bits, n is itself the magnitude of that half. */
typedef struct { const uint16_t *places; int64_t bits, unit, flip, zero; } field;

/* A weight is scale * levels[code] + sign * min, and `group` weights share a scale and a min. */
typedef struct {
    int64_t size, group, nbytes, is_even, sign;
    const float *levels;
    field codes, scales, mins;
} grid;

/* The columns in `order`, in which groups stay together. Row j of `gains` is what column j takes
 * of the errors before it, and `costs` weigh what is then left. */
typedef struct { const int64_t *order; const float *gains, *costs; } feedback;

INLINE floats either(ints condition, floats yes, floats no) {
    return (floats)((condition & (ints)yes) | (~condition & (ints)no));
}

INLINE floats of_half(ints half) {
    return (floats)((words)((floats)((half & 0x7fff) << 13) * 0x1p112f) | ((words)half & 0x8000) << 16);
}

/* A block has a vector for each of its bytes. */
INLINE ints load(const field *f, const ints *block, int64_t index) {
    ints n = {0};
    for (int b = 0; b < f->bits; b++) {
        int place = f->places[index * f->bits + b];
        n |= (block[place / 8] >> place % 8 & 1) << b;
    }
    return n ^ (int32_t)f->flip;
}

INLINE void store(const field *f, ints *block, int64_t index, ints n) {
    n ^= (int32_t)f->flip;
    for (int b = 0; b < f->bits; b++, n >>= 1) {
        int place = f->places[index * f->bits + b];
        block[place / 8] = (block[place / 8] & ~(1 << place % 8)) | (n & 1) << place % 8;
    }
}

/* Gives each lane one of `count` rows, the last as often as it takes, with its columns in order. */
static void into_lanes(const feedback *f, const float *rows, int64_t count, int64_t size, floats *lanes) {
    floats turned[LARGEST_BLOCK];
    for (int64_t j = 0; j < size; j += LANES) {
        UNROLLED for (int r = 0; r < LANES; r++) turned[j + r] = *(const floats *)(rows + MIN(r, count - 1) * size + j);
        transpose((words *)turned + j);
    }
    for (int64_t j = 0; j < size; j++) lanes[j] = turned[f->order[j]];
}

/* So many steps further from zero, as far as the field goes. */
INLINE ints moved(const field *f, ints n, int32_t steps) {
    ints below = n < (int32_t)f->zero;
    n += (steps ^ below) - below;
    int32_t top = f->bits == 15 ? 0x7bff : (1 << f->bits) - 1;
    n &= n > 0;
    return n - ((n - top) & (n > top));
}

INLINE floats value(const field *f, ints n, ints unit) {
    if (f->bits == 15) return of_half(n | (unit & 0x8000));
    return of_half(unit) * AS_FLOATS(n - (int32_t)f->zero);
}

INLINE floats nearest(const int is_even, const grid *g, floats place, floats *code) {
    const float *levels = g->levels, last = (1 << g->codes.bits) - 1;
    floats zero = {0}, level = zero + levels[0];
    if (is_even) { /* The levels are whole numbers. */
        place = smaller(larger(place, level), level + last);
        place = (place + ROUNDER) - ROUNDER;
        *code = place - level;
        return place;
    }
    *code = zero;
    for (int i = 1; i <= last; i++) {
        ints above = place > (levels[i - 1] + levels[i]) / 2;
        level += either(above, zero + (levels[i] - levels[i - 1]), zero);
        *code -= AS_FLOATS(above);
    }
    return level;
}

/* Rounds the group that begins at `first` in `ways` ways. Gives each one's cost. */
INLINE void round_group(const int ways, const grid *g, const feedback *f, int64_t first,
                        const floats *values, const floats *wanted, const floats *scale,
                        const floats *min, floats *errors, floats *codes, floats *cost) {
    floats inverse[TOGETHER], code;
    UNROLLED for (int w = 0; w < ways; w++) {
        cost[w] = (floats){0};
        inverse[w] = either(scale[w] != 0, 1 / scale[w], cost[w]);
    }
    for (int64_t j = 0; j < g->group; j++) {
        const float *gains = f->gains + (first + j) * g->size + first;
        floats aim[TOGETHER];
        UNROLLED for (int w = 0; w < ways; w++) aim[w] = wanted[j];
        for (int64_t i = 0; i < j; i++)
            UNROLLED for (int w = 0; w < ways; w++) aim[w] += errors[i * ways + w] * gains[i];
        UNROLLED for (int w = 0; w < ways; w++) {
            floats rounded = nearest(g->is_even, g, (aim[w] - min[w]) * inverse[w], &code) * scale[w] + min[w];
            cost[w] += (aim[w] - rounded) * (aim[w] - rounded) * f->costs[first + j];
            errors[j * ways + w] = values[j] - rounded;
            if (ways == 1) codes[j] = code;
        }
    }
}

/* The cost of rounding each of a group's weights to its nearest level, in TOGETHER ways. */
INLINE void cost_plainly(const int is_even, const grid *g, const float *costs, const floats *wanted,
                         const floats *scale, const floats *min, floats *cost) {
    floats inverse[TOGETHER], start[TOGETHER], sum[TOGETHER], code;
    UNROLLED for (int w = 0; w < TOGETHER; w++) {
        sum[w] = (floats){0};
        inverse[w] = 1 / either(scale[w] != 0, scale[w], sum[w] + 1e-12f);
        start[w] = min[w] * inverse[w];
    }
    for (int64_t j = 0; j < g->group; j++)
        UNROLLED for (int w = 0; w < TOGETHER; w++) {
            floats place = wanted[j] * inverse[w] - start[w];
            floats gap = place - nearest(is_even, g, place, &code);
            sum[w] += gap * gap * costs[j];
        }
    UNROLLED for (int w = 0; w < TOGETHER; w++) cost[w] = sum[w] / (inverse[w] * inverse[w]);
}

/* Adds what eight columns take of the first `count` errors. Their gains are `stride` apart. */
INLINE void take(const float *gains, int64_t stride, int64_t count, const floats *errors, floats *sums) {
    floats sum[8];
    UNROLLED for (int k = 0; k < 8; k++) sum[k] = sums[k];
    for (int64_t i = 0; i < count; i++)
        UNROLLED for (int k = 0; k < 8; k++) sum[k] += errors[i] * gains[k * stride + i];
    UNROLLED for (int k = 0; k < 8; k++) sums[k] = sum[k];
}

/* `data` holds a block for each of `count` rows of `weights`, which decode to `decoded`. Each group
 * tries `tries` pairs of `steps` from its scale and min there, a multiple of TOGETHER. Feedback moves
 * a group's own aims little, so only the best of each way is tried with it.
 *
 * A row's block is changed only if that lowers its cost, and leaves its plain error under twice what
 * it was: a column that costs nothing here may count on another text. */
EXPORT
void round_blocks(const grid *g, const feedback *f, int64_t tries, const int32_t *steps,
                  int64_t count, const float *weights, const float *decoded, uint8_t *data) {
    const int64_t size = g->size, group = g->group;
    for (int64_t top = 0; top < count; top += LANES) {
        floats values[LARGEST_BLOCK], errors[LARGEST_BLOCK], codes[LARGEST_GROUP];
        floats wanted[LARGEST_GROUP], tried[LARGEST_GROUP * TOGETHER], gain = {0}, slack = {0};
        ints block[MOST_BYTES];
        for (int r = 0; r < LANES; r++)
            for (int64_t i = 0; i < g->nbytes; i++) block[i][r] = data[MIN(top + r, count - 1) * g->nbytes + i];
        const ints unit = block[g->scales.unit] | block[g->scales.unit + 1] << 8;
        const ints min_unit = block[g->mins.unit] | block[g->mins.unit + 1] << 8;
        into_lanes(f, weights + top * size, count - top, size, values);
        into_lanes(f, decoded + top * size, count - top, size, errors);
        for (int64_t j = 0; j < size; j++) errors[j] = values[j] - errors[j];
        for (int64_t j = 0; j < size; j++) slack += 4 * errors[j] * errors[j];
        for (int64_t j = 0; j < size; j += 8) { /* The cost of the blocks as they are. */
            memcpy(wanted, errors + j, 8 * sizeof(floats));
            take(f->gains + j * size, size, j + 7, errors, wanted);
            for (int k = 0; k < 8; k++) gain += wanted[k] * wanted[k] * f->costs[j + k];
        }
        for (int64_t first = 0; first < size; first += group) {
            const int64_t s = f->order[first] / group;
            const ints given = load(&g->scales, block, s), given_min = load(&g->mins, block, s);
            floats scale[TOGETHER], min[TOGETHER], cost[TOGETHER], least[TOGETHER];
            ints n[TOGETHER], m[TOGETHER], best[TOGETHER], best_min[TOGETHER];
            memcpy(wanted, values + first, group * sizeof(floats));
            for (int64_t j = 0; j < group; j += 8)
                take(f->gains + (first + j) * size, size, first, errors, wanted + j);
            UNROLLED for (int w = 0; w < TOGETHER; w++) {
                least[w] = (floats){0} + INFINITY;
                best[w] = given;
                best_min[w] = given_min;
            }
            for (int64_t t = 0; t < tries; t += TOGETHER) {
                UNROLLED for (int w = 0; w < TOGETHER; w++) {
                    n[w] = moved(&g->scales, given, steps[2 * (t + w)]);
                    m[w] = moved(&g->mins, given_min, steps[2 * (t + w) + 1]);
                    scale[w] = value(&g->scales, n[w], unit);
                    min[w] = value(&g->mins, m[w], min_unit) * (float)g->sign;
                }
                if (g->is_even) cost_plainly(1, g, f->costs + first, wanted, scale, min, cost);
                else cost_plainly(0, g, f->costs + first, wanted, scale, min, cost);
                UNROLLED for (int w = 0; w < TOGETHER; w++) {
                    ints better = cost[w] < least[w];
                    least[w] = either(better, cost[w], least[w]);
                    best[w] ^= (best[w] ^ n[w]) & better;
                    best_min[w] ^= (best_min[w] ^ m[w]) & better;
                }
            }
            UNROLLED for (int w = 0; w < TOGETHER; w++) {
                scale[w] = value(&g->scales, best[w], unit);
                min[w] = value(&g->mins, best_min[w], min_unit) * (float)g->sign;
            }
            round_group(TOGETHER, g, f, first, values + first, wanted, scale, min, tried, 0, cost);
            UNROLLED for (int w = 1; w < TOGETHER; w++) {
                ints better = cost[w] < cost[0];
                cost[0] = either(better, cost[w], cost[0]);
                best[0] ^= (best[0] ^ best[w]) & better;
                best_min[0] ^= (best_min[0] ^ best_min[w]) & better;
            }
            scale[0] = value(&g->scales, best[0], unit);
            min[0] = value(&g->mins, best_min[0], min_unit) * (float)g->sign;
            round_group(1, g, f, first, values + first, wanted, scale, min, errors + first, codes, cost);
            gain -= cost[0];
            store(&g->scales, block, s, best[0]);
            store(&g->mins, block, s, best_min[0]);
            for (int64_t j = 0; j < group; j++) store(&g->codes, block, f->order[first + j], (ints)(codes[j] + ROUNDER));
        }
        for (int64_t j = 0; j < size; j++) slack -= errors[j] * errors[j];
        for (int r = 0; r < LANES && top + r < count; r++)
            if (gain[r] > 0 && slack[r] > 0)
                for (int64_t i = 0; i < g->nbytes; i++) data[(top + r) * g->nbytes + i] = block[i][r];
    }
}
#endif
