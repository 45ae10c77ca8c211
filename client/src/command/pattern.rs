//! Data that tells where it belongs, so that misplaced and stale bytes are noticed.

fn bytes(seed: u64) -> impl Iterator<Item = [u8; 8]> {
    let first = fastrand::Rng::with_seed(seed).u64(..);
    (0u64..).map(move |index| {
        first
            .wrapping_add(index.wrapping_mul(0x9e37_79b9_7f4a_7c15))
            .to_le_bytes()
    })
}

pub fn fill(target: &mut [u8], seed: u64) {
    let ((words, tail), mut source) = (target.as_chunks_mut(), bytes(seed));
    words
        .iter_mut()
        .zip(&mut source)
        .for_each(|(word, value)| *word = value);
    tail.iter_mut()
        .zip(source.flatten())
        .for_each(|(byte, value)| *byte = value);
}

pub fn matches(data: &[u8], seed: u64) -> bool {
    let ((words, tail), mut source) = (data.as_chunks(), bytes(seed));
    words.iter().zip(&mut source).all(|(word, value)| *word == value)
        && tail.iter().zip(source.flatten()).all(|(byte, value)| *byte == value)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_changed_byte_is_noticed() {
        let mut data = [0; 21];
        fill(&mut data, 5);
        assert!(matches(&data, 5) && !matches(&data, 6));
        for index in 0..data.len() {
            let mut changed = data;
            changed[index] ^= 1;
            assert!(!matches(&changed, 5));
        }
    }
}
