/* Chooses a block's scales and codes with each weight's error passed on. A lane holds a row. */
#ifdef FLOAT32
#define LARGEST_BLOCK 256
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

static int32_t load(const field *f, const uint8_t *block, int64_t index) {
    int32_t n = 0;
    for (int b = 0; b < f->bits; b++) {
        int place = f->places[index * f->bits + b];
        n |= (block[place / 8] >> place % 8 & 1) << b;
    }
    return n ^ f->flip;
}

INLINE void store(const field *f, uint8_t *block, int64_t index, int32_t n) {
    for (int b = 0; b < f->bits; b++) {
        int place = f->places[index * f->bits + b];
        block[place / 8] = (block[place / 8] & ~(1 << place % 8)) | ((n ^ f->flip) >> b & 1) << place % 8;
    }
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

INLINE floats nearest(const grid *g, floats place, floats *code) {
    const float *levels = g->levels, last = (1 << g->codes.bits) - 1;
    floats zero = {0}, level = zero + levels[0];
    if (g->is_even) {
        place -= level;
        place = either(place > 0, either(place < last, place, zero + last), zero);
        *code = (place + 12582912.f) - 12582912.f;
        return level + *code;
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
            floats rounded = nearest(g, (aim[w] - min[w]) * inverse[w], &code) * scale[w] + min[w];
            cost[w] += (aim[w] - rounded) * (aim[w] - rounded) * f->costs[first + j];
            errors[j * ways + w] = values[j] - rounded;
            if (ways == 1) codes[j] = code;
        }
    }
}

/* What the columns from `first` on take of the errors before `first`, for eight of them. */
INLINE void take(const grid *g, const feedback *f, int64_t first, int64_t before,
                 const floats *errors, floats *sums) {
    floats sum[8];
    UNROLLED for (int k = 0; k < 8; k++) sum[k] = sums[k];
    for (int64_t i = 0; i < before; i++)
        UNROLLED for (int k = 0; k < 8; k++) sum[k] += errors[i] * f->gains[(first + k) * g->size + i];
    UNROLLED for (int k = 0; k < 8; k++) sums[k] = sum[k];
}

/* `data` holds a block for each of `count` rows of `weights`, which decode to `decoded`. Each group
 * tries `tries` pairs of `steps` from its scale and min there, a multiple of TOGETHER. A row's block
 * is changed only if that lowers its cost, and leaves its plain error under twice what it was: a
 * column that costs nothing here may count on another text. */
EXPORT
void round_blocks(const grid *g, const feedback *f, int64_t tries, const int32_t *steps,
                  int64_t count, const float *weights, const float *decoded, uint8_t *data) {
    const int64_t size = g->size, group = g->group;
    for (int64_t top = 0; top < count; top += LANES) {
        floats values[LARGEST_BLOCK], errors[LARGEST_BLOCK], codes[LARGEST_BLOCK];
        floats wanted[LARGEST_GROUP], tried[LARGEST_GROUP * TOGETHER], gain = {0}, slack = {0};
        ints scales[LARGEST_BLOCK / 16], mins[LARGEST_BLOCK / 16], unit, min_unit;
        for (int r = 0; r < LANES; r++) {
            int64_t row = MIN(top + r, count - 1);
            const uint8_t *block = data + row * g->nbytes;
            for (int64_t j = 0; j < size; j++) {
                values[j][r] = weights[row * size + f->order[j]];
                errors[j][r] = values[j][r] - decoded[row * size + f->order[j]];
            }
            for (int64_t s = 0; s * group < size; s++) {
                scales[s][r] = load(&g->scales, block, f->order[s * group] / group);
                mins[s][r] = load(&g->mins, block, f->order[s * group] / group);
            }
            unit[r] = block[g->scales.unit] | block[g->scales.unit + 1] << 8;
            min_unit[r] = block[g->mins.unit] | block[g->mins.unit + 1] << 8;
        }
        for (int64_t j = 0; j < size; j++) slack += 4 * errors[j] * errors[j];
        for (int64_t j = 0; j < size; j += 8) { /* The cost of the blocks as they are. */
            memcpy(wanted, errors + j, 8 * sizeof(floats));
            take(g, f, j, j + 7, errors, wanted);
            for (int k = 0; k < 8; k++) gain += wanted[k] * wanted[k] * f->costs[j + k];
        }
        for (int64_t s = 0, first = 0; first < size; s++, first += group) {
            floats scale[TOGETHER], min[TOGETHER], cost[TOGETHER], least = (floats){0} + INFINITY;
            ints best = scales[s], best_min = mins[s], n[TOGETHER], m[TOGETHER];
            memcpy(wanted, values + first, group * sizeof(floats));
            for (int64_t j = 0; j < group; j += 8) take(g, f, first + j, first, errors, wanted + j);
            for (int64_t t = 0; t < tries; t += TOGETHER) {
                UNROLLED for (int w = 0; w < TOGETHER; w++) {
                    n[w] = moved(&g->scales, scales[s], steps[2 * (t + w)]);
                    m[w] = moved(&g->mins, mins[s], steps[2 * (t + w) + 1]);
                    scale[w] = value(&g->scales, n[w], unit);
                    min[w] = value(&g->mins, m[w], min_unit) * (float)g->sign;
                }
                round_group(TOGETHER, g, f, first, values + first, wanted, scale, min, tried, 0, cost);
                UNROLLED for (int w = 0; w < TOGETHER; w++) {
                    ints better = cost[w] < least;
                    least = either(better, cost[w], least);
                    best ^= (best ^ n[w]) & better;
                    best_min ^= (best_min ^ m[w]) & better;
                }
            }
            scale[0] = value(&g->scales, scales[s] = best, unit);
            min[0] = value(&g->mins, mins[s] = best_min, min_unit) * (float)g->sign;
            round_group(1, g, f, first, values + first, wanted, scale, min, errors + first, codes + first, cost);
            gain -= cost[0];
        }
        for (int64_t j = 0; j < size; j++) slack -= errors[j] * errors[j];
        for (int r = 0; r < LANES && top + r < count; r++) {
            uint8_t *block = data + (top + r) * g->nbytes;
            if (!(gain[r] > 0 && slack[r] > 0)) continue;
            for (int64_t j = 0; j < size; j++) store(&g->codes, block, f->order[j], codes[j][r]);
            for (int64_t s = 0; s * group < size; s++) {
                store(&g->scales, block, f->order[s * group] / group, scales[s][r]);
                store(&g->mins, block, f->order[s * group] / group, mins[s][r]);
            }
        }
    }
}
#endif
