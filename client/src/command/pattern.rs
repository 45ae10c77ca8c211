//! Data that tells where it belongs, so that misplaced and stale bytes are noticed. Each seed gives another pattern.

/// What each word of a pattern adds to the word before it. The step is odd, so no word comes twice.
const STEP: u64 = 0x9e37_79b9_7f4a_7c15;

/// The endless pattern of a seed, in words of 8 bytes.
fn pattern_words(seed: u64) -> impl Iterator<Item = [u8; 8]> {
    let first = fastrand::Rng::with_seed(seed).u64(..);
    (0u64..).map(move |index| {
        let word = first.wrapping_add(index.wrapping_mul(STEP));
        word.to_le_bytes()
    })
}

/// Overwrites `target` with the seed's pattern.
pub fn fill(target: &mut [u8], seed: u64) {
    let mut pattern = pattern_words(seed);
    let (words, tail) = target.as_chunks_mut();
    for (word, value) in words.iter_mut().zip(&mut pattern) {
        *word = value;
    }
    for (byte, value) in tail.iter_mut().zip(pattern.flatten()) {
        *byte = value;
    }
}

/// Whether `data` is the seed's pattern.
pub fn matches(data: &[u8], seed: u64) -> bool {
    let mut pattern = pattern_words(seed);
    let (words, tail) = data.as_chunks();
    let words_match = words.iter().zip(&mut pattern).all(|(word, value)| *word == value);
    words_match && tail.iter().zip(pattern.flatten()).all(|(byte, value)| *byte == value)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_changed_byte_is_noticed() {
        let mut data = [0; 21];
        fill(&mut data, 5);
        assert!(matches(&data, 5));
        assert!(!matches(&data, 6));
        for index in 0..data.len() {
            let mut changed = data;
            changed[index] ^= 1;
            assert!(!matches(&changed, 5));
        }
    }
}
