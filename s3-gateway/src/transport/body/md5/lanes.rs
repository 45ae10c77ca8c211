//! MD5's compression function (RFC 1321) on up to sixteen streams at once.
//!
//! MD5 folds each 64-byte block into a state of four 32-bit words, in 64 steps. Every step needs the result of the step
//! before it, so one stream cannot use a processor's width. Independent streams can: a 256-bit vector holds eight
//! 32-bit words, its *lanes*, and each stream gets one lane. The code below is then the RFC's own algorithm, with every
//! word replaced by a vector of that word from eight streams. Even then most of the processor waits, so a second *group*
//! of eight takes little more time.
#![expect(unsafe_code)]

/// How many streams are hashed at once.
pub const LANES: usize = GROUPS * GROUP_LANES;
const GROUPS: usize = 2;
const GROUP_LANES: usize = 8;
/// The RFC's words A, B, C and D of one stream.
pub type State = [u32; 4];
pub type Block = [u8; 64];

/// Folds the blocks of each lane's input into that lane's state. All inputs have the same number of blocks.
///
/// Only the first `lanes_used` lanes matter. The states of the other lanes end up with no meaning.
pub fn compress_many(states: &mut [State; LANES], inputs: [&[Block]; LANES], lanes_used: usize) {
    debug_assert!(inputs.iter().all(|input| input.len() == inputs[0].len()));
    // For one stream, plain instructions are faster than vectors.
    #[cfg(target_arch = "x86_64")]
    if lanes_used > 1 && is_x86_feature_detected!("avx2") {
        let (states, _) = states.as_chunks_mut();
        let (inputs, _) = inputs.as_chunks();
        if lanes_used <= GROUP_LANES {
            // SAFETY: the processor has AVX2.
            return unsafe { x86::with_best::<1>(states, inputs) };
        }
        // SAFETY: the same.
        return unsafe { x86::with_best::<GROUPS>(states, inputs) };
    }
    for (state, blocks) in states.iter_mut().zip(inputs).take(lanes_used) {
        md5::block_api::compress(state, blocks);
    }
}

/// The vector code. Everything is inlined into the two entry points, so it is compiled once for each instruction set,
/// and its loops are unrolled until every index and rotation is a constant.
#[cfg(target_arch = "x86_64")]
mod x86 {
    use std::arch::x86_64::*;
    use std::mem::transmute;

    use super::{Block, GROUP_LANES, State};

    type States = [State; GROUP_LANES];
    type Inputs<'a> = [&'a [Block]; GROUP_LANES];

    /// One 32-bit word from each of the eight streams.
    type Words = __m256i;

    /// The RFC's table T: the constant that each of the 64 steps adds.
    #[rustfmt::skip]
    const SINES: [u32; 64] = [
        0xd76a_a478, 0xe8c7_b756, 0x2420_70db, 0xc1bd_ceee,
        0xf57c_0faf, 0x4787_c62a, 0xa830_4613, 0xfd46_9501,
        0x6980_98d8, 0x8b44_f7af, 0xffff_5bb1, 0x895c_d7be,
        0x6b90_1122, 0xfd98_7193, 0xa679_438e, 0x49b4_0821,
        0xf61e_2562, 0xc040_b340, 0x265e_5a51, 0xe9b6_c7aa,
        0xd62f_105d, 0x0244_1453, 0xd8a1_e681, 0xe7d3_fbc8,
        0x21e1_cde6, 0xc337_07d6, 0xf4d5_0d87, 0x455a_14ed,
        0xa9e3_e905, 0xfcef_a3f8, 0x676f_02d9, 0x8d2a_4c8a,
        0xfffa_3942, 0x8771_f681, 0x6d9d_6122, 0xfde5_380c,
        0xa4be_ea44, 0x4bde_cfa9, 0xf6bb_4b60, 0xbebf_bc70,
        0x289b_7ec6, 0xeaa1_27fa, 0xd4ef_3085, 0x0488_1d05,
        0xd9d4_d039, 0xe6db_99e5, 0x1fa2_7cf8, 0xc4ac_5665,
        0xf429_2244, 0x432a_ff97, 0xab94_23a7, 0xfc93_a039,
        0x655b_59c3, 0x8f0c_cc92, 0xffef_f47d, 0x8584_5dd1,
        0x6fa8_7e4f, 0xfe2c_e6e0, 0xa301_4314, 0x4e08_11a1,
        0xf753_7e82, 0xbd3a_f235, 0x2ad7_d2bb, 0xeb86_d391,
    ];

    const STEPS_PER_ROUND: usize = 16;
    const WORDS_PER_BLOCK: usize = 16;

    /// What differs between MD5's four rounds, apart from their mixing functions.
    struct Round {
        /// The word of the block that the round's first step adds.
        first_word: usize,
        /// How many words further on, around the block, each next step's word is.
        word_stride: usize,
        /// By how many bits the steps rotate, in a cycle of four.
        rotations: [i32; 4],
    }

    #[rustfmt::skip]
    const ROUNDS: [Round; 4] = [
        Round { first_word: 0, word_stride: 1, rotations: [7, 12, 17, 22] },
        Round { first_word: 1, word_stride: 5, rotations: [5, 9, 14, 20] },
        Round { first_word: 5, word_stride: 3, rotations: [4, 11, 16, 23] },
        Round { first_word: 0, word_stride: 7, rotations: [6, 10, 15, 21] },
    ];

    /// Folds all blocks of the first `GROUPS` inputs into their states, with the best instructions that there are.
    ///
    /// # Safety
    /// The processor has AVX2.
    pub unsafe fn with_best<const GROUPS: usize>(states: &mut [States], inputs: &[Inputs]) {
        if is_x86_feature_detected!("avx512vl") {
            // SAFETY: the processor has AVX-512VL.
            unsafe { with_avx512::<GROUPS>(states, inputs) }
        } else {
            // SAFETY: the caller vouches for AVX2.
            unsafe { with_avx2::<GROUPS>(states, inputs) }
        }
    }

    /// The same source as [`with_avx2`]. With AVX-512 the compiler makes one instruction of each rotation, and one of
    /// each mixing function.
    #[target_feature(enable = "avx2,avx512vl")]
    fn with_avx512<const GROUPS: usize>(states: &mut [States], inputs: &[Inputs]) {
        // SAFETY: this function is compiled for AVX2, and its caller has vouched for that.
        unsafe { compress::<GROUPS>(states, inputs) }
    }

    #[target_feature(enable = "avx2")]
    fn with_avx2<const GROUPS: usize>(states: &mut [States], inputs: &[Inputs]) {
        // SAFETY: this function is compiled for AVX2, and its caller has vouched for that.
        unsafe { compress::<GROUPS>(states, inputs) }
    }

    /// # Safety
    /// The processor has AVX2.
    #[inline(always)]
    unsafe fn compress<const GROUPS: usize>(states: &mut [States], inputs: &[Inputs]) {
        // The compiler adds last any constant that it can see. That would lengthen the chain of instructions that each
        // step waits for, so the table is hidden from it.
        let sines = std::hint::black_box(&SINES);
        let mut vectors: [[Words; 4]; GROUPS] = std::array::from_fn(|group| to_vectors(&states[group]));
        // SAFETY: the caller vouches for the instructions.
        unsafe {
            let mut blocks = [[[_mm256_setzero_si256(); 8]; 2]; GROUPS];
            for index in 0..inputs[0][0].len() {
                let vectors_before = vectors;
                for (block, group_inputs) in blocks.iter_mut().zip(inputs) {
                    *block = load_block(group_inputs, index);
                }
                // Written out, so that each call has its step number as a constant.
                macro_rules! steps_from {
                    ($($first:literal)*) => { $(
                        for (state, block) in vectors.iter_mut().zip(&blocks) {
                            four_steps::<$first>(state, block, sines);
                        }
                    )* };
                }
                steps_from!(0 4 8 12 16 20 24 28 32 36 40 44 48 52 56 60);
                for (word, word_before) in vectors.as_flattened_mut().iter_mut().zip(vectors_before.as_flattened()) {
                    *word = _mm256_add_epi32(*word, *word_before);
                }
            }
        }
        for (group_states, state) in states.iter_mut().zip(vectors) {
            *group_states = from_vectors(state);
        }
    }

    /// From a state for each stream to a vector for each of A, B, C and D.
    #[inline(always)]
    fn to_vectors(states: &States) -> [Words; 4] {
        let by_word = [0, 1, 2, 3].map(|word| states.map(|state| state[word]));
        // SAFETY: the conversion is between plain bits of one size.
        unsafe { transmute::<[[u32; GROUP_LANES]; 4], [Words; 4]>(by_word) }
    }

    #[inline(always)]
    fn from_vectors(vectors: [Words; 4]) -> States {
        // SAFETY: the conversion is between plain bits of one size.
        let by_word = unsafe { transmute::<[Words; 4], [[u32; GROUP_LANES]; 4]>(vectors) };
        std::array::from_fn(|lane| by_word.map(|word| word[lane]))
    }

    /// The sixteen words of each stream's block number `index`: the first eight, and the last eight.
    ///
    /// # Safety
    /// The processor has AVX2.
    #[inline(always)]
    unsafe fn load_block(inputs: &Inputs, index: usize) -> [[Words; 8]; 2] {
        // SAFETY: the caller vouches for the instructions, and the conversion is between plain bits of one size.
        unsafe {
            // As it is loaded, a vector holds eight words of one stream.
            let mut halves = [[_mm256_setzero_si256(); GROUP_LANES]; 2];
            for (lane, input) in inputs.iter().enumerate() {
                [halves[0][lane], halves[1][lane]] = transmute::<Block, [__m256i; 2]>(input[index]);
            }
            [transpose(halves[0]), transpose(halves[1])]
        }
    }

    /// Transposes 8 by 8 words: word `n` of each row goes to row `n`.
    ///
    /// # Safety
    /// The processor has AVX2.
    #[inline(always)]
    unsafe fn transpose(mut rows: [__m256i; 8]) -> [Words; 8] {
        // SAFETY: the caller vouches for the instructions.
        unsafe {
            // The matrix has four quarters of 4 by 4 words. Interleaving rows twice transposes each quarter in place.
            for _ in 0..2 {
                let old = rows;
                for (to, from) in [(0, 0), (2, 1), (4, 4), (6, 5)] {
                    rows[to] = _mm256_unpacklo_epi32(old[from], old[from + 2]);
                    rows[to + 1] = _mm256_unpackhi_epi32(old[from], old[from + 2]);
                }
            }
            // Then the upper right quarter and the lower left quarter change places.
            const LEFT_HALVES: i32 = 0x20;
            const RIGHT_HALVES: i32 = 0x31;
            for row in 0..4 {
                let upper = rows[row];
                let lower = rows[row + 4];
                rows[row] = _mm256_permute2x128_si256::<LEFT_HALVES>(upper, lower);
                rows[row + 4] = _mm256_permute2x128_si256::<RIGHT_HALVES>(upper, lower);
            }
        }
        rows
    }

    /// Runs four steps, from step number `FIRST` on. In the RFC's terms a step is
    /// `a = b + ((a + mix(b, c, d) + word + sine) <<< rotation)`, after which the four words change roles.
    ///
    /// # Safety
    /// The processor has AVX2.
    #[inline(always)]
    unsafe fn four_steps<const FIRST: usize>(state: &mut [Words; 4], block: &[[Words; 8]; 2], sines: &[u32; 64]) {
        let round_number = FIRST / STEPS_PER_ROUND;
        let round = &ROUNDS[round_number];
        #[expect(
            clippy::needless_range_loop,
            reason = "the step also picks the word and the rotation"
        )]
        for step in FIRST..FIRST + 4 {
            let [a, b, c, d] = *state;
            let word = block.as_flattened()[(round.first_word + step * round.word_stride) % WORDS_PER_BLOCK];
            let rotation = round.rotations[step % 4];
            // SAFETY: the caller vouches for the instructions.
            unsafe {
                let mixed = match round_number {
                    // F: each bit is c's where b has a one, and else d's.
                    0 => _mm256_xor_si256(d, _mm256_and_si256(b, _mm256_xor_si256(c, d))),
                    // G: each bit is b's where d has a one, and else c's.
                    1 => _mm256_xor_si256(c, _mm256_and_si256(d, _mm256_xor_si256(b, c))),
                    // H: b ^ c ^ d.
                    2 => _mm256_xor_si256(b, _mm256_xor_si256(c, d)),
                    // I: c ^ (b | !d).
                    _ => _mm256_xor_si256(c, _mm256_or_si256(b, _mm256_xor_si256(d, _mm256_set1_epi32(-1)))),
                };
                // Only `b` comes from the step before, so this much of the sum need not wait for that step.
                let sine = _mm256_set1_epi32(sines[step].cast_signed());
                let early_sum = _mm256_add_epi32(a, _mm256_add_epi32(word, sine));
                let sum = _mm256_add_epi32(early_sum, mixed);
                // AVX2 has no rotation.
                let high_bits = _mm256_sllv_epi32(sum, _mm256_set1_epi32(rotation));
                let low_bits = _mm256_srlv_epi32(sum, _mm256_set1_epi32(32 - rotation));
                let rotated = _mm256_or_si256(high_bits, low_bits);
                *state = [d, _mm256_add_epi32(b, rotated), b, c];
            }
        }
    }

    /// On a processor that has AVX-512, no other test reaches the code for AVX2.
    #[test]
    fn avx2_agrees_with_the_crate() {
        use super::{GROUPS, LANES};

        assert!(is_x86_feature_detected!("avx2"), "this test needs AVX2");
        let mut random = fastrand::Rng::with_seed(7);
        let mut inputs = [[[0; size_of::<Block>()]; 3]; LANES];
        random.fill(inputs.as_flattened_mut().as_flattened_mut());
        let mut states = [State::default(); LANES];
        states.as_flattened_mut().fill_with(|| random.u32(..));

        let mut expected = states;
        for (state, blocks) in expected.iter_mut().zip(&inputs) {
            md5::block_api::compress(state, blocks);
        }
        let inputs = inputs.each_ref().map(|blocks| &blocks[..]);
        // SAFETY: the processor has AVX2, as the test has checked.
        unsafe { with_avx2::<GROUPS>(states.as_chunks_mut().0, inputs.as_chunks().0) };
        assert_eq!(states, expected);
    }
}
