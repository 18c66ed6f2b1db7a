/* The random bits that noise.py defines. They also serve as derived keys. */
#pragma once

#include <stdint.h>

static inline uint64_t random_bits(uint64_t key, uint64_t id) {
    uint64_t bits = key + (id + 1) * 0x9E3779B97F4A7C15;
    bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9;
    bits = (bits ^ bits >> 27) * 0x94D049BB133111EB;
    return bits ^ bits >> 31;
}
