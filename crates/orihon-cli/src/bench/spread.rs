//! The median and the range of a figure that is measured several times.

use orihon::internal::median;
use serde::Serialize;

#[derive(Serialize)]
pub struct Spread {
    pub median: f64,
    pub min: f64,
    pub max: f64,
    rounds: Vec<f64>,
}

impl Spread {
    pub fn of(rounds: Vec<f64>) -> Self {
        let extreme = |pick| rounds.iter().copied().fold(rounds[0], pick);
        let [min, max] = [f64::min, f64::max].map(extreme);
        Self { median: median(rounds.clone()), min, max, rounds }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_median_of_an_even_count_lies_between_the_middle_two() {
        let spread = Spread::of(vec![9.0, 1.0, 4.0, 2.0]);
        assert_eq!((spread.min, spread.median, spread.max), (1.0, 3.0, 9.0));
        assert_eq!(Spread::of(vec![9.0, 1.0, 4.0]).median, 4.0);
    }
}
