/* Encodes IQ2 and IQ3 with each eight weights' error passed on. A lane holds a row. */
#ifdef FLOAT32
#define OCTET 8
#define BUNDLE 4
#define MOST_BUNDLES 512 /* A cost's lowest bits hold its bundle's number. */
#define MOST_HALVES 81
#define MOST_LEVELS 8
#define TOP_SCALE 15
#define TRIES 8 /* Scales. All sixteen would give under 1% more. */

typedef struct { int32_t first, seconds[BUNDLE], words[BUNDLE]; } bundle;

/* As encode/codebook.py describes it. A word has `span` weights. */
typedef struct {
    int64_t size, group, nbytes, span, level_count, bundle_count;
    const float *levels, *magnitudes;
    const bundle *bundles;
    field words, signs, scales;
    float usual, grain;
} codebook;

typedef struct {
    ints words[LARGEST_GROUP / 4], signs[LARGEST_GROUP / OCTET];
    floats errors[LARGEST_GROUP], cost;
} attempt;

/* Every sum of one of `a` and one of `b`. */
INLINE void add_each(const floats *a, const floats *b, int count, floats *sums) {
    for (int i = 0; i < count; i++)
        for (int k = 0; k < count; k++) *sums++ = a[i] + b[k];
}

/* The cost of each half of a word. */
INLINE void cost_halves(const codebook *c, const floats *sizes, const float *weights, floats *costs) {
    floats single[4][MOST_LEVELS], pairs[2][9];
    const int count = c->level_count;
    for (int j = 0; j < c->span / 2; j++)
        for (int l = 0; l < count; l++)
            single[j][l] = (sizes[j] - c->levels[l]) * (sizes[j] - c->levels[l]) * weights[j];
    if (c->span == 4) {
        add_each(single[0], single[1], MOST_LEVELS, costs);
    } else {
        add_each(single[0], single[1], 3, pairs[0]);
        add_each(single[2], single[3], 3, pairs[1]);
        add_each(pairs[0], pairs[1], 9, costs);
    }
}

/* Tries every word. Costs are not negative, so their bits have the order of unsigned numbers. */
INLINE ints nearest_word(const codebook *c, const bundle *bundles, const floats *sizes,
                         const float *weights, floats *magnitudes) {
    floats firsts[MOST_HALVES], seconds[MOST_HALVES];
    cost_halves(c, sizes, weights, firsts);
    cost_halves(c, sizes + c->span / 2, weights + c->span / 2, seconds);
#define HALF_AT(costs, offset) (*(const floats *)((const char *)(costs) + (uint32_t)(offset)))
    words least = EVERY(UINT32_MAX), number = {0};
    for (const bundle *b = bundles; b < bundles + c->bundle_count; b++, number += 1) {
        floats some = smaller(HALF_AT(seconds, b->seconds[0]), HALF_AT(seconds, b->seconds[1]));
        floats more = smaller(HALF_AT(seconds, b->seconds[2]), HALF_AT(seconds, b->seconds[3]));
        words cost = (words)(HALF_AT(firsts, b->first) + smaller(some, more));
        least = smaller_words(least, (cost & -MOST_BUNDLES) | number);
    }
    ints found;
    for (int r = 0; r < LANES; r++) {
        const bundle *b = bundles + least[r] % MOST_BUNDLES;
        uint64_t best = UINT64_MAX;
        UNROLLED for (int k = 0; k < BUNDLE; k++) {
            uint64_t cost = ((const word *)&HALF_AT(seconds, b->seconds[k]))[r];
            best = MIN(best, cost << 32 | b->words[k]);
        }
        found[r] = (int32_t)best;
        for (int j = 0; j < c->span; j++) magnitudes[j][r] = c->magnitudes[found[r] * c->span + j];
    }
    return found;
}

/* Takes the aims' signs away. Where their number must be even, the one that matters least is wrong. */
INLINE ints take_signs(const codebook *c, floats *aims, const float *weights) {
    ints signs = {0}, odd = {0}, cheapest = {0};
    floats least = (floats){0} + INFINITY;
    UNROLLED for (int j = 0; j < OCTET; j++) {
        ints negative = aims[j] < 0;
        signs |= negative & 1 << j;
        odd ^= negative;
        aims[j] = (floats)((ints)aims[j] & INT32_MAX);
        ints cheaper = aims[j] * weights[j] < least;
        least = either(cheaper, aims[j] * weights[j], least);
        cheapest ^= (cheapest ^ 1 << j) & cheaper;
    }
    if (c->signs.bits == OCTET) return signs;
    UNROLLED for (int j = 0; j < OCTET; j++) aims[j] = either(odd & (cheapest == 1 << j), -aims[j], aims[j]);
    return signs ^ (odd & cheapest);
}

/* Encodes the group that begins at `first` with this scale. */
static void try_scale(const codebook *c, const bundle *bundles, const feedback *f, int64_t first,
                      const floats *values, const floats *wanted, const floats *scale, attempt *a) {
    floats inverse = either(*scale != 0, 1 / *scale, *scale);
    a->cost = (floats){0};
    for (int64_t o = 0; o < c->group; o += OCTET) {
        const float *costs = f->costs + (first + o) * OCTET;
        floats aims[OCTET], sizes[OCTET], codes[OCTET];
        float weights[OCTET];
        memcpy(aims, wanted + o, sizeof aims);
        take(f->gains + (first + o) * c->size + first, c->size, o, a->errors, aims);
        UNROLLED for (int j = 0; j < OCTET; j++) {
            weights[j] = costs[j * OCTET + j];
            sizes[j] = aims[j] * inverse;
        }
        ints signs = a->signs[o / OCTET] = take_signs(c, sizes, weights);
        for (int64_t j = 0; j < OCTET; j += c->span)
            a->words[(o + j) / c->span] = nearest_word(c, bundles, sizes + j, weights + j, codes + j);
        UNROLLED for (int j = 0; j < OCTET; j++) {
            codes[j] = (floats)((words)codes[j] | (words)signs >> j << 31);
            a->errors[o + j] = values[o + j] - codes[j] * *scale;
            aims[j] -= codes[j] * *scale;
        }
        UNROLLED for (int j = 0; j < OCTET; j++) {
            floats sum = {0};
            UNROLLED for (int k = 0; k < OCTET; k++) sum += aims[k] * costs[j * OCTET + k];
            a->cost += sum * aims[j];
        }
    }
}

/* At least what gives the weights the `usual` size. More, while that saves more in the weights that
 * lie beyond the top level than a coarser grain costs in all. */
INLINE floats guess_scale(const codebook *c, const feedback *f, int64_t first, const floats *values) {
    float weights[LARGEST_GROUP], whole = 0;
    floats squares = {0};
    for (int64_t j = 0; j < c->group; j++) {
        weights[j] = f->costs[(first + j) * OCTET + j % OCTET];
        squares += values[j] * values[j] * weights[j];
        whole += weights[j];
    }
    const float top = c->levels[c->level_count - 1];
    floats least = roots(squares / whole) / c->usual, scale = least;
    for (int step = 0; step < 3; step++) { /* Newton's method. */
        floats wanted = {0}, held = (floats){0} + c->grain * whole;
        for (int64_t j = 0; j < c->group; j++) {
            floats size = (floats)((ints)values[j] & INT32_MAX);
            floats weight = either(size > scale * top, (floats){0} + weights[j], (floats){0});
            wanted += weight * size;
            held += weight;
        }
        scale = larger(least, wanted / (held * top));
    }
    return scale;
}

/* Of a number that is not negative. One that is too large becomes infinity. */
INLINE ints to_half(floats x) {
    return (ints)smaller_words(((words)(x * 0x1p-112f) + 0x1000) >> 13, EVERY(0x7c00));
}

/* Fills `data` with a block for each of `count` rows of `weights`.
 *
 * Each group tries the scales around its guess. `f` has costs for each octet, as a matrix. */
EXPORT
void encode_words(const codebook *c, const feedback *f, int64_t count, const float *weights, uint8_t *data) {
    const int64_t size = c->size, group = c->group;
    bundle bundles[MOST_BUNDLES]; /* With the halves as offsets in bytes. */
    for (int64_t b = 0; b < c->bundle_count; b++) {
        bundles[b] = c->bundles[b];
        bundles[b].first *= sizeof(floats);
        for (int k = 0; k < BUNDLE; k++) bundles[b].seconds[k] *= sizeof(floats);
    }
    for (int64_t top = 0; top < count; top += LANES) {
        floats values[LARGEST_BLOCK], errors[LARGEST_BLOCK], wanted[LARGEST_GROUP], widest = {0};
        into_lanes(f, weights + top * size, count - top, size, values);
        for (int64_t first = 0; first < size; first += group)
            widest = larger(widest, guess_scale(c, f, first, values + first));
        ints half = to_half(widest / (2 * TOP_SCALE + 1));
        ints block[MOST_BYTES] = {half & 0xff, half >> 8};
        floats unit = of_half(half);
        for (int64_t first = 0; first < size; first += group) {
            memcpy(wanted, values + first, group * sizeof(floats));
            for (int64_t j = 0; j < group; j += OCTET)
                take(f->gains + (first + j) * size, size, first, errors, wanted + j);
            floats lowest = (guess_scale(c, f, first, wanted) / unit - TRIES) / 2;
            lowest = smaller(larger(lowest, (floats){0}), (floats){0} + (TOP_SCALE + 1 - TRIES));
            attempt best = {0}, next = {0};
            ints scales = (ints)(lowest + ROUNDER) & TOP_SCALE, chosen = scales;
            for (int64_t t = 0; t < TRIES; t++, scales += 1) {
                floats scale = unit * AS_FLOATS(2 * scales + 1);
                try_scale(c, bundles, f, first, values + first, wanted, &scale, t ? &next : &best);
                if (!t) continue;
                ints better = next.cost < best.cost;
                chosen ^= (chosen ^ scales) & better;
                for (size_t i = 0; i < sizeof best / sizeof(floats); i++) /* Bit for bit. */
                    ((floats *)&best)[i] = either(better, ((floats *)&next)[i], ((floats *)&best)[i]);
            }
            memcpy(errors + first, best.errors, group * sizeof(floats));
            store(&c->scales, block, f->order[first] / group, chosen);
            for (int64_t j = 0; j < group; j += c->span)
                store(&c->words, block, f->order[first + j] / c->span, best.words[j / c->span]);
            for (int64_t j = 0; j < group; j += OCTET)
                store(&c->signs, block, f->order[first + j] / OCTET, best.signs[j / OCTET]);
        }
        for (int r = 0; r < LANES && top + r < count; r++)
            for (int64_t i = 0; i < c->nbytes; i++) data[(top + r) * c->nbytes + i] = block[i][r];
    }
}
#endif
