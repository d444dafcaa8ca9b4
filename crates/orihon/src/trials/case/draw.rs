//! Random cases.

use super::{Arrangement, Case, Form, Mask};
use crate::attention::DataType::{Bf16, Bool, F16, F32, Fp8};
use crate::ops::random;

const MAX_PRODUCTS: usize = 1 << 26;
const MAX_TRAINING_PRODUCTS: usize = 1 << 24;
const MAX_CACHE_NUMBERS: usize = 1 << 20;

/// A series of random choices.
pub struct Dice {
    seed: u64,
    throws: u64,
}

impl Dice {
    pub fn new(seed: u64) -> Self {
        Self { seed: random::bits(seed, u64::MAX - 1), throws: 0 }
    }

    pub fn below(&mut self, end: usize) -> usize {
        self.throws += 1;
        (random::bits(self.seed, self.throws) % end as u64) as usize
    }

    /// `count` numbers of mean 0 and standard deviation 1.
    pub fn bells(&mut self, count: usize) -> Vec<f32> {
        let first = self.throws + 1;
        self.throws += count as u64;
        (first..=self.throws).map(|throw| random::bell(self.seed, throw)).collect()
    }

    /// The numbers below `end` in some order.
    pub fn shuffled(&mut self, end: usize) -> Vec<u32> {
        let mut numbers = Vec::from_iter(0..end as u32);
        (1..end).for_each(|last| numbers.swap(last, self.below(last + 1)));
        numbers
    }

    fn one_in(&mut self, count: usize) -> bool {
        self.below(count) == 0
    }

    fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.below(choices.len())]
    }

    /// From 1 to about `most`, and often at the edge of a tile.
    fn length(&mut self, most: usize) -> usize {
        let any = 1 + self.below(most);
        if self.one_in(3) { any.next_multiple_of(64) + self.below(3) - 1 } else { any }
    }
}

impl Case {
    /// A small case. The first 96 seeds pair each kind of head with each kind of step.
    pub fn random(seed: u64) -> Self {
        let dice = &mut Dice::new(seed);
        let mut case = Self { seed, ..Self::with_heads(seed, dice) };
        if dice.one_in(3) {
            case.cache_type = dice.pick(&[Fp8, Fp8, Fp8, Fp8, F32, F16, Bf16]);
            case.cache_scales = dice.pick(&[[0.021, 0.013], [1.0, 1.0], [0.009, 0.3]]);
        }
        let paged = Form::Paged(dice.pick(&[8, 16, 32, 64]));
        case.form = dice.pick(&[Form::Dense, Form::Ragged, paged, paged]);
        case.arrangement = {
            use Arrangement::{Broadcast, HeadsFirst, Packed, Padded, Plain};
            dice.pick(&[Plain, HeadsFirst, Padded, Packed, Packed, Broadcast])
        };
        case.draw_scores(dice);
        case.draw_lengths(dice);
        case.log_sums = dice.one_in(2);
        case.invariant = dice.one_in(5);
        case.allow_fp8 = dice.one_in(6);
        case
    }

    /// One that has a backward pass.
    pub fn random_training(seed: u64) -> Self {
        let (dice, any) = (&mut Dice::new(!seed), Self::random(1000 + seed));
        let [key_size, value_size] = [any.key_size, any.value_size].map(|size| size.min(256));
        let mut case = Self {
            form: if any.form == Form::Dense { Form::Dense } else { Form::Ragged },
            query_heads: any.query_heads.min(8 * any.kv_heads),
            key_size,
            value_size,
            latent: false,
            cache_type: any.query_type,
            dropout: dice.pick(&[0.0, 0.0, 0.1, 0.6]),
            log_sums: true,
            allow_fp8: false,
            ..any
        };
        case.shorten_while(|case| case.products() > MAX_TRAINING_PRODUCTS);
        case
    }

    fn with_heads(seed: u64, dice: &mut Dice) -> Self {
        let data_type = dice.pick(&[Bf16, Bf16, F16, F16, F32]);
        let (kv_heads, sharing) = (dice.pick(&[1, 2, 2, 3]), dice.pick(&[1, 1, 1, 2, 3, 4, 7, 8]));
        let plain = |size| Self::new(data_type, [kv_heads * sharing, kv_heads], size, &[]);
        match seed % 16 {
            kind @ 0..11 => {
                plain([64, 128, 256, 32, 80, 96, 112, 192, 512, 64, 128][kind as usize])
            }
            11 => plain(1 + dice.below(255)),
            12 => plain(dice.pick(&[1, 7, 8, 24, 40, 72, 100, 160, 255])),
            13 => {
                let sizes = [(192, 128), (192, 128), (64, 256), (128, 64), (37, 50), (96, 320)];
                let (key_size, value_size) = dice.pick(&sizes);
                Self { value_size, ..plain(key_size) }
            }
            14 => Self::latent(data_type, dice.pick(&[16, 128]), &[]),
            _ => {
                let (value_size, rope) = dice.pick(&[(256, 32), (128, 64), (48, 16), (50, 7)]);
                let latent = Self::latent(data_type, dice.pick(&[1, 5, 16, 40]), &[]);
                Self { key_size: value_size + rope, value_size, ..latent }
            }
        }
    }

    fn draw_scores(&mut self, dice: &mut Dice) {
        let window = (dice.pick(&[0, 5, 63, 100, 700]), dice.pick(&[0, 0, 3, 70, usize::MAX]));
        self.window = dice.pick(&[None, None, Self::CAUSAL, Self::CAUSAL, Some(window)]);
        self.top_left = dice.one_in(5);
        self.scale = dice.one_in(4).then(|| dice.pick(&[0.011, 0.3, 1.0])).or(self.scale);
        self.sharpness = dice.pick(&[0.1, 1.0, 1.0, 4.0, 12.0]);
        self.softcap = dice.one_in(5).then(|| dice.pick(&[1.5, 30.0]));
        self.alibi = dice.one_in(5);
        self.sinks = dice.one_in(5);
        self.mask = dice.one_in(3).then(|| Mask {
            data_type: dice.pick(&[Bool, F32, F16, Bf16]),
            broadcasts: [2, 2, 4, 10].map(|odds| dice.one_in(odds)),
            transposed: dice.one_in(4),
        });
    }

    fn draw_lengths(&mut self, dice: &mut Dice) {
        let (step, count) = ((self.seed / 16 + self.seed % 16) as usize % 6, 1 + dice.below(4));
        let sequence = |index| match if step < 4 { step } else { (index + step) % 5 } {
            0 => [dice.length(300); 2].into(),
            1 => (dice.length(200), dice.length(400)),
            2 => (1, dice.length(6000)),
            3 => (dice.pick(&[1, 1, 1, 2, 5]), dice.length(500)),
            _ => dice.pick(&[(0, 0), (0, 9), (1, 0), (40, 0)]),
        };
        self.lengths = (0..if step < 4 { count } else { count + 2 }).map(sequence).collect();
        if self.form == Form::Dense {
            // Few dense cases are spent on having nothing to compute.
            self.lengths.retain(|(queries, keys)| queries * keys > 0 || dice.one_in(3));
            self.lengths = vec![dice.pick(&self.lengths); count.min(3)];
        }
        let cache_numbers = |case: &Self| {
            let keys: usize = case.lengths.iter().map(|(_, keys)| keys).sum();
            keys * case.kv_heads * (case.key_size + case.value_size)
        };
        self.shorten_while(|case| {
            case.products() > MAX_PRODUCTS || cache_numbers(case) > MAX_CACHE_NUMBERS
        });
    }

    fn shorten_while(&mut self, is_large: impl Fn(&Self) -> bool) {
        while is_large(self) {
            self.lengths.iter_mut().for_each(|(q, k)| (*q, *k) = (*q - *q / 4, *k - *k / 4));
        }
    }
}
