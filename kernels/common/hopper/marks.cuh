// What blocks tell each other at a roll call, through memory that nothing has cleared.
//
// Each mark is a run of NaNs that no instruction makes, and its reader wipes it. Random bits would
// match one of the verdicts once in 2^63 words. A false answer only costs time.
#pragma once

#include "common/types.cuh"

constexpr u64 HERE = 0xFFF3'7FA9'FF8D'7FE5;
constexpr u64 ALL_HERE = 0x7FF1'FF97'7FBB'FFC7, SOME_ABSENT = 0xFFF5'7F9F'FFAD'7FD9;
