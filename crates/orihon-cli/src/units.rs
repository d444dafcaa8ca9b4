//! Sizes and times, as users write them.

use std::time::Duration;

const EXPECTED_SIZE: &str = "expected a size such as 600MiB or 8GB";
/// Thirty years: as good as never, and still safe to add to a clock.
const MAX_SECONDS: f64 = 1e9;

pub fn parse_size(text: &str) -> Result<usize, &'static str> {
    let bytes = parse_size::parse_size(text).ok().and_then(|bytes| bytes.try_into().ok());
    bytes.ok_or(EXPECTED_SIZE)
}

pub fn parse_limit(text: &str) -> Result<usize, &'static str> {
    // A small number without a unit is meant as a share, or as gigabytes.
    let least = if text.parse::<f64>().is_ok() { 1 << 20 } else { 1 };
    parse_size(text).ok().filter(|&bytes| bytes >= least).ok_or(EXPECTED_SIZE)
}

pub fn parse_seconds(text: &str) -> Result<Duration, &'static str> {
    let in_units = |(unit, factor)| Some(text.strip_suffix(unit)?.parse::<f64>().ok()? * factor);
    let seconds =
        [("", 1.0), ("s", 1.0), ("m", 60.0), ("h", 3600.0)].into_iter().find_map(in_units);
    let seconds = seconds.or((text == "never").then_some(f64::INFINITY)).filter(|&own| own >= 0.0);
    let seconds =
        seconds.ok_or("expected a number of seconds, such as 600 or 0.5; 5m, 2h or never")?;
    Ok(Duration::from_secs_f64(seconds.min(MAX_SECONDS)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_have_binary_and_decimal_units() {
        assert_eq!(parse_limit("600MiB"), Ok(600 << 20));
        assert_eq!(parse_limit("8GB"), Ok(8_000_000_000));
        assert_eq!(parse_limit("1.5 gib"), Ok(3 << 29));
        for text in ["", "0", "0.9", "8", "-1GB", "lots", "8 parsecs", "99999999EiB"] {
            assert!(parse_limit(text).is_err(), "{text}");
        }
    }

    #[test]
    fn times_may_have_a_unit() {
        let seconds = |text| parse_seconds(text).ok().map(|time| time.as_secs());
        let expected = [Some(90), Some(90), Some(90), Some(7200), Some(1_000_000_000), None, None];
        assert_eq!(["90", "90s", "1.5m", "2h", "never", "-1", "5ms"].map(seconds), expected);
    }
}
