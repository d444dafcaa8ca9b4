//! Which workers make a chain, and which layers a new one should take.

use std::collections::BTreeMap;
use std::ops::Range;
use std::time::Duration;

/// The indexes of the cheapest spans that lead from the first layer to the last, or what is lacking.
pub fn cheapest(spans: &[(Range<usize>, Duration)], layers: usize) -> Result<Vec<usize>, String> {
    let mut order = Vec::from_iter((0..spans.len()).filter(|&index| !spans[index].0.is_empty()));
    order.sort_by_key(|&index| spans[index].0.start);
    let mut best = BTreeMap::from([(0, (Duration::ZERO, Vec::new()))]);
    for index in order {
        let (span, cost) = &spans[index];
        let Some((before, chain)) = best.get(&span.start) else { continue };
        let longer = (before.saturating_add(*cost), [&chain[..], &[index]].concat());
        if best.get(&span.end).is_none_or(|known| longer.0 < known.0) {
            best.insert(span.end, longer);
        }
    }
    if let Some((_, chain)) = best.remove(&layers) {
        return Ok(chain);
    }
    let counts = coverage(&Vec::from_iter(spans.iter().map(|(span, _)| span.clone())), layers);
    let gaps = Vec::from_iter(
        runs(&counts).filter(|run| counts[run.start] == 0).map(|run| format!("{run:?}")),
    );
    Err(match best.range(..layers).next_back() {
        Some((end, _)) if gaps.is_empty() => {
            format!("no worker starts at layer {end}, where another ends")
        }
        _ => format!("no worker has layers {}", gaps.join(" and ")),
    })
}

/// The first run of layers that the fewest workers have.
pub fn least_covered(taken: &[Range<usize>], layers: usize) -> Range<usize> {
    let counts = coverage(taken, layers);
    runs(&counts).min_by_key(|run| counts[run.start]).unwrap_or_default()
}

fn coverage(spans: &[Range<usize>], layers: usize) -> Vec<usize> {
    (0..layers).map(|layer| spans.iter().filter(|span| span.contains(&layer)).count()).collect()
}

fn runs(counts: &[usize]) -> impl Iterator<Item = Range<usize>> {
    counts.chunk_by(usize::eq).scan(0, |end, run| {
        *end += run.len();
        Some(*end - run.len()..*end)
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn chain(spans: &[(Range<usize>, u64)]) -> Result<Vec<usize>, String> {
        cheapest(
            &Vec::from_iter(
                spans.iter().map(|(span, cost)| (span.clone(), Duration::from_secs(*cost))),
            ),
            30,
        )
    }

    #[test]
    fn the_cheapest_spans_that_meet_make_the_chain() {
        let spans = [
            (20..30, 1),
            (0..10, 1),
            (10..30, 5),
            (10..20, 3),
            (10..20, 2),
            (5..30, 0),
            (0..99, 0),
        ];
        assert_eq!(chain(&spans), Ok(vec![1, 4, 0]));
        assert_eq!(chain(&spans[1..]), Ok(vec![0, 1]));
    }

    #[test]
    fn what_is_lacking_is_named() {
        assert_eq!(chain(&[]), Err("no worker has layers 0..30".into()));
        assert_eq!(
            chain(&[(5..10, 1), (20..30, 1)]),
            Err("no worker has layers 0..5 and 10..20".into())
        );
        assert_eq!(
            chain(&[(0..20, 1), (10..30, 1)]),
            Err("no worker starts at layer 20, where another ends".into())
        );
    }

    #[test]
    fn a_new_worker_fills_the_first_gap_and_then_doubles_the_thinnest_part() {
        assert_eq!(least_covered(&[0..10, 20..25], 30), 10..20);
        assert_eq!(least_covered(&[0..10, 0..10, 10..20, 20..30], 30), 10..30);
    }
}
