//! Several spans that hold one value, one after the other.

use std::io::{self, Read};

use super::span::{Span, SpanMut};
use crate::s3::error::Error;

pub fn total_bytes<'a>(spans: impl IntoIterator<Item = &'a Span<'a>>) -> usize {
    spans.into_iter().map(Span::len).sum()
}

/// Splits the first `bytes` off a chain of spans. `split` cuts the front off one span.
pub fn take_front<S>(spans: &mut Vec<S>, bytes: usize, len: fn(&S) -> usize, split: fn(&mut S, usize) -> S) -> Vec<S> {
    let mut left = bytes;
    let mut whole = 0;
    while whole < spans.len() && len(&spans[whole]) <= left {
        left -= len(&spans[whole]);
        whole += 1;
    }
    let mut front: Vec<S> = spans.drain(..whole).collect();
    if left > 0 {
        front.push(split(&mut spans[0], left));
    }
    front
}

/// Copies the spans into a target that is as long as they are together.
pub fn gather(spans: &[Span<'_>], mut target: &mut [u8]) -> Result<(), Error> {
    for span in spans {
        span.read(
            0,
            target.split_off_mut(..span.len()).expect("the target is long enough"),
        )?;
    }
    Ok(())
}

/// Copies the source over the start of the spans, which have room for it.
pub fn scatter(mut source: &[u8], spans: &mut [SpanMut<'_>]) -> Result<(), Error> {
    for span in spans {
        let bytes = span.len().min(source.len());
        span.write(source.split_off(..bytes).expect("it has so many"))?;
    }
    assert!(source.is_empty());
    Ok(())
}

/// Reads spans of any memory as one stream.
pub struct ChainReader<'a, I> {
    later: I,
    current: Option<&'a Span<'a>>,
    /// How much of the current span has been read.
    offset: usize,
}

impl<'a, I: Iterator<Item = &'a Span<'a>>> ChainReader<'a, I> {
    pub fn new(mut spans: I) -> Self {
        Self {
            current: spans.next(),
            later: spans,
            offset: 0,
        }
    }
}

impl<'a, I: Iterator<Item = &'a Span<'a>>> Read for ChainReader<'a, I> {
    fn read(&mut self, target: &mut [u8]) -> io::Result<usize> {
        let mut filled = 0;
        while let Some(span) = self.current.filter(|_| filled < target.len()) {
            let bytes = (span.len() - self.offset).min(target.len() - filled);
            let space = &mut target[filled..filled + bytes];
            span.read(self.offset, space).map_err(io::Error::other)?;
            filled += bytes;
            self.offset += bytes;
            if self.offset == span.len() {
                self.current = self.later.next();
                self.offset = 0;
            }
        }
        Ok(filled)
    }
}
