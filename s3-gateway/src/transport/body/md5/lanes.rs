//! MD5's compression function (RFC 1321) on eight streams, each in one lane of a vector.
#![expect(unsafe_code)]

pub const LANES: usize = 8;
pub type State = [u32; 4];
pub type Block = [u8; 64];

/// The inputs have equal lengths. Only the first `count` lanes matter.
pub fn compress_many(states: &mut [State; LANES], inputs: [&[Block]; LANES], count: usize) {
    #[cfg(target_arch = "x86_64")]
    if count > 1 && is_x86_feature_detected!("avx512vl") {
        // SAFETY: the processor has these instructions.
        return unsafe { x86::with_avx512(states, inputs) };
    } else if count > 1 && is_x86_feature_detected!("avx2") {
        // SAFETY: as above.
        return unsafe { x86::with_avx2(states, inputs) };
    }
    states
        .iter_mut()
        .zip(inputs)
        .take(count)
        .for_each(|(state, blocks)| md5::block_api::compress(state, blocks));
}

#[cfg(target_arch = "x86_64")]
mod x86 {
    use std::arch::x86_64::*;
    use std::mem::transmute;

    use super::{Block, LANES, State};

    const SINES: [u32; 64] = [
        0xd76a_a478,
        0xe8c7_b756,
        0x2420_70db,
        0xc1bd_ceee,
        0xf57c_0faf,
        0x4787_c62a,
        0xa830_4613,
        0xfd46_9501,
        0x6980_98d8,
        0x8b44_f7af,
        0xffff_5bb1,
        0x895c_d7be,
        0x6b90_1122,
        0xfd98_7193,
        0xa679_438e,
        0x49b4_0821,
        0xf61e_2562,
        0xc040_b340,
        0x265e_5a51,
        0xe9b6_c7aa,
        0xd62f_105d,
        0x0244_1453,
        0xd8a1_e681,
        0xe7d3_fbc8,
        0x21e1_cde6,
        0xc337_07d6,
        0xf4d5_0d87,
        0x455a_14ed,
        0xa9e3_e905,
        0xfcef_a3f8,
        0x676f_02d9,
        0x8d2a_4c8a,
        0xfffa_3942,
        0x8771_f681,
        0x6d9d_6122,
        0xfde5_380c,
        0xa4be_ea44,
        0x4bde_cfa9,
        0xf6bb_4b60,
        0xbebf_bc70,
        0x289b_7ec6,
        0xeaa1_27fa,
        0xd4ef_3085,
        0x0488_1d05,
        0xd9d4_d039,
        0xe6db_99e5,
        0x1fa2_7cf8,
        0xc4ac_5665,
        0xf429_2244,
        0x432a_ff97,
        0xab94_23a7,
        0xfc93_a039,
        0x655b_59c3,
        0x8f0c_cc92,
        0xffef_f47d,
        0x8584_5dd1,
        0x6fa8_7e4f,
        0xfe2c_e6e0,
        0xa301_4314,
        0x4e08_11a1,
        0xf753_7e82,
        0xbd3a_f235,
        0x2ad7_d2bb,
        0xeb86_d391,
    ];
    const ROTATIONS: [[i32; 4]; 4] = [[7, 12, 17, 22], [5, 9, 14, 20], [4, 11, 16, 23], [6, 10, 15, 21]];
    /// For each round: the word of its first step, and the distance to the next.
    const WORD_ORDER: [(usize, usize); 4] = [(0, 1), (1, 5), (5, 3), (0, 7)];

    /// The compiler turns the same source into single rotations and three-way logic.
    #[target_feature(enable = "avx2,avx512vl")]
    pub fn with_avx512(states: &mut [State; LANES], inputs: [&[Block]; LANES]) {
        // SAFETY: this function has AVX2.
        unsafe { compress(states, inputs) }
    }

    #[target_feature(enable = "avx2")]
    pub fn with_avx2(states: &mut [State; LANES], inputs: [&[Block]; LANES]) {
        // SAFETY: as above.
        unsafe { compress(states, inputs) }
    }

    /// Word `n` of each row goes to row `n`.
    ///
    /// # Safety
    /// The processor has AVX2.
    #[inline(always)]
    unsafe fn transpose(mut rows: [__m256i; 8]) -> [__m256i; 8] {
        // SAFETY: the caller vouches for the instructions.
        unsafe {
            for _ in 0..2 {
                let old = rows;
                for (to, from) in [(0, 0), (2, 1), (4, 4), (6, 5)] {
                    rows[to] = _mm256_unpacklo_epi32(old[from], old[from + 2]);
                    rows[to + 1] = _mm256_unpackhi_epi32(old[from], old[from + 2]);
                }
            }
            for low in 0..4 {
                let (first, second) = (rows[low], rows[low + 4]);
                rows[low] = _mm256_permute2x128_si256::<0x20>(first, second);
                rows[low + 4] = _mm256_permute2x128_si256::<0x31>(first, second);
            }
        }
        rows
    }

    /// # Safety
    /// As for `transpose`.
    #[inline(always)]
    unsafe fn four_steps<const FIRST: usize>(state: &mut [__m256i; 4], words: &[[__m256i; 8]; 2], sines: &[u32; 64]) {
        for step in FIRST..FIRST + 4 {
            let ([a, b, c, d], (first, distance)) = (*state, WORD_ORDER[FIRST / 16]);
            let (word, rotation) = (
                words.as_flattened()[(first + step * distance) % 16],
                ROTATIONS[FIRST / 16][step % 4],
            );
            // SAFETY: the caller vouches for the instructions.
            unsafe {
                let mixed = match FIRST / 16 {
                    0 => _mm256_xor_si256(d, _mm256_and_si256(b, _mm256_xor_si256(c, d))),
                    1 => _mm256_xor_si256(c, _mm256_and_si256(d, _mm256_xor_si256(b, c))),
                    2 => _mm256_xor_si256(b, _mm256_xor_si256(c, d)),
                    _ => _mm256_xor_si256(c, _mm256_or_si256(b, _mm256_xor_si256(d, _mm256_set1_epi32(-1)))),
                };
                let early = _mm256_add_epi32(a, _mm256_add_epi32(word, _mm256_set1_epi32(sines[step].cast_signed())));
                let sum = _mm256_add_epi32(early, mixed);
                let left = _mm256_sllv_epi32(sum, _mm256_set1_epi32(rotation));
                let rotated = _mm256_or_si256(left, _mm256_srlv_epi32(sum, _mm256_set1_epi32(32 - rotation)));
                *state = [d, _mm256_add_epi32(b, rotated), b, c];
            }
        }
    }

    /// # Safety
    /// As for `transpose`.
    #[inline(always)]
    unsafe fn compress(states: &mut [State; LANES], inputs: [&[Block]; LANES]) {
        // Constants that the compiler can see it adds last, which lengthens the chain that every step waits for.
        let sines = std::hint::black_box(&SINES);
        // SAFETY: the caller vouches for the instructions, and the conversions are between plain bits of one size.
        unsafe {
            let mut state: [__m256i; 4] = transmute([0, 1, 2, 3].map(|word| states.map(|state| state[word])));
            for index in 0..inputs[0].len() {
                let (mut halves, before) = ([[_mm256_setzero_si256(); 8]; 2], state);
                for (lane, input) in inputs.iter().enumerate() {
                    [halves[0][lane], halves[1][lane]] = transmute::<Block, [__m256i; 2]>(input[index]);
                }
                let words = [transpose(halves[0]), transpose(halves[1])];
                macro_rules! steps {
                    ($($first:literal)*) => { $(four_steps::<$first>(&mut state, &words, sines);)* };
                }
                steps!(0 4 8 12 16 20 24 28 32 36 40 44 48 52 56 60);
                for (now, before) in state.iter_mut().zip(before) {
                    *now = _mm256_add_epi32(*now, before);
                }
            }
            let by_word = transmute::<[__m256i; 4], [[u32; LANES]; 4]>(state);
            *states = std::array::from_fn(|lane| by_word.map(|word| word[lane]));
        }
    }

    /// The choice at run time leaves this one untried on a processor that has AVX-512.
    #[test]
    fn avx2_agrees_with_the_crate() {
        assert!(is_x86_feature_detected!("avx2"), "this test needs AVX2");
        let mut random = fastrand::Rng::with_seed(7);
        let inputs: [[Block; 3]; LANES] =
            std::array::from_fn(|_| [(); 3].map(|()| std::array::from_fn(|_| random.u8(..))));
        let mut expected: [State; LANES] = std::array::from_fn(|_| [(); 4].map(|()| random.u32(..)));
        let mut states = expected;
        // SAFETY: it has just been checked.
        unsafe { with_avx2(&mut states, inputs.each_ref().map(|blocks| &blocks[..])) };
        expected
            .iter_mut()
            .zip(&inputs)
            .for_each(|(state, blocks)| md5::block_api::compress(state, blocks));
        assert_eq!(states, expected);
    }
}
