//! Stretches of JSON that differ from an earlier one only in their digits, and so have their values in the same places.
//!
//! That is nearly every `source` block and what follows it, which is two thirds of an event's bytes. Comparing them
//! takes a fraction of the time of scanning them.

use std::ops::Range;
use std::sync::Arc;

use wide::u8x16;

use super::shape::Shape;
use crate::json::{Sort, Token};

/// One for each table that is busy at the same time.
const MAX_MODELS: usize = 32;
const MAX_MODEL_BYTES: usize = 4096;

/// After so many misses in a row the objects are taken to have no likeness, and few are tried.
const PATIENCE: u32 = 4 * MAX_MODELS as u32;

const BLOCK: usize = 16;

pub struct Model {
    /// Each byte may lie from `least` to `least + spread`.
    blocks: Vec<[u8x16; 2]>,
    /// What came before it, by the caller's own number.
    after: u32,
    pub length: usize,
    pub shape: Arc<Shape>,
    /// From its start.
    pub tokens: Vec<Token>,
}

impl Model {
    #[inline(always)]
    fn block_fits([least, spread]: &[u8x16; 2], bytes: &[u8; BLOCK]) -> bool {
        (u8x16::from_array(*bytes) - *least).saturating_sub(*spread) == u8x16::splat(0)
    }

    /// The first block that does not fit. `likely` is looked at before all others.
    #[inline(always)]
    fn misfit(&self, input: &[u8], likely: usize) -> Option<usize> {
        let Some(found) = input.as_chunks::<BLOCK>().0.get(..self.blocks.len()) else { return Some(likely) };
        if self.blocks.get(likely).is_some_and(|block| !Self::block_fits(block, &found[likely])) {
            return Some(likely);
        }
        let excess = self
            .blocks
            .iter()
            .zip(found)
            .map(|([least, spread], bytes)| (u8x16::from_array(*bytes) - *least).saturating_sub(*spread));
        if excess.fold(u8x16::splat(0), |all, one| all | one) == u8x16::splat(0) {
            return None;
        }
        self.blocks.iter().zip(found).position(|(block, bytes)| !Self::block_fits(block, bytes))
    }
}

#[derive(Default)]
pub struct Lookalikes {
    /// The newest is last.
    models: Vec<Model>,
    /// The block in which models last differed, which is where the table's name is.
    telling_block: usize,
    misses: u32,
}

impl Lookalikes {
    /// The model that the start of `input` is like.
    #[inline]
    pub fn find(&mut self, after: u32, input: &[u8]) -> Option<&Model> {
        for model in self.models.iter().rev().filter(|model| model.after == after) {
            match model.misfit(input, self.telling_block) {
                Some(block) => self.telling_block = block,
                None => {
                    self.misses = 0;
                    return Some(model);
                }
            }
        }
        None
    }

    /// Takes what was scanned from `start` to the end of its object as a model.
    pub fn learn(
        &mut self,
        after: u32,
        input: &[u8],
        Range { start, end }: Range<usize>,
        shape: &Arc<Shape>,
        tokens: &[Token],
    ) {
        let (text, is_flat) =
            (&input[start..end], |token: &Token| !matches!(token.sort, Sort::Object | Sort::Array | Sort::Remembered));
        self.misses = self.misses.wrapping_add(1);
        if self.misses > PATIENCE {
            self.models.clear();
        }
        let is_worth_trying = self.misses <= PATIENCE || self.misses.is_multiple_of(PATIENCE);
        if !is_worth_trying || text.len() > MAX_MODEL_BYTES || text.contains(&b'\n') || !tokens.iter().all(is_flat) {
            return;
        }
        let mut ranges: Vec<(u8, u8)> = text.iter().map(|byte| (*byte, 0)).collect();
        let relative =
            |token: &Token| Token { start: token.start - start as u32, end: token.end - start as u32, ..*token };
        let tokens: Vec<Token> = tokens.iter().map(relative).collect();
        // Digits in the members' names must stay as they are.
        for token in &tokens {
            match &mut ranges[token.start as usize..token.end as usize] {
                // The operation's letter may differ too.
                [only @ (b'a'..=b'z', _)] => *only = (b'a', b'z' - b'a'),
                all => all.iter_mut().filter(|(byte, _)| byte.is_ascii_digit()).for_each(|range| *range = (b'0', 9)),
            }
        }
        ranges.resize(text.len().next_multiple_of(BLOCK), (0, u8::MAX));
        let block = |ranges: &[(u8, u8); BLOCK]| {
            [ranges.map(|range| range.0), ranges.map(|range| range.1)].map(u8x16::from_array)
        };
        if self.models.len() == MAX_MODELS {
            self.models.remove(0);
        }
        self.models.push(Model {
            blocks: ranges.as_chunks().0.iter().map(block).collect(),
            after,
            length: text.len(),
            shape: shape.clone(),
            tokens,
        });
    }
}
