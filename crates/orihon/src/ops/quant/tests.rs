use std::fs;

use serde::Deserialize;

use super::*;
use crate::ops::random;
use crate::testing::fixture;

/// Random blocks as the `gguf` package reads them.
#[derive(Clone, Deserialize)]
struct Reference {
    name: String,
    id: Option<u32>,
    bytes: Vec<u8>,
    values: Vec<f32>,
}

fn references() -> impl Iterator<Item = (Quant, Reference)> {
    let text = fs::read(fixture("references/quants.json")).unwrap();
    let all: Vec<Reference> = serde_json::from_slice(&text).unwrap();
    let named = move |name| all.iter().find(|reference| reference.name == name).unwrap().clone();
    let of_gguf = Quant::ALL.iter().filter(|quant| quant.format().id.is_some());
    of_gguf.map(move |&quant| (quant, named(quant.format().name)))
}

fn round_trip(quant: Quant, values: &[f32]) -> Vec<f32> {
    let format = quant.format();
    let (mut bytes, mut back) =
        (vec![0; values.len() / format.values * format.bytes], values.to_vec());
    quant.encode(values, &mut bytes);
    quant.decode(&bytes, &mut back);
    back
}

#[test]
fn each_format_decodes_to_the_values_of_the_gguf_package() {
    for (quant, reference) in references() {
        let mut values = vec![f32::NAN; reference.values.len()];
        quant.decode(&reference.bytes, &mut values);
        assert_eq!((quant.format().id, values), (reference.id, reference.values), "{quant:?}");
    }
}

#[test]
fn a_block_is_written_as_it_was_read() {
    for (quant, reference) in references() {
        for bytes in reference.bytes.chunks(quant.format().bytes) {
            let (mut block, mut written) = (Block::EMPTY, vec![0xff; bytes.len()]);
            block.read(quant.format(), bytes);
            block.write(quant.format(), &mut written);
            assert_eq!(written, bytes, "{quant:?}");
        }
    }
}

#[test]
fn fitting_loses_no_more_than_the_levels_must() {
    let values: Vec<_> = (0..1 << 14).map(|index| 0.02 * random::bell(1, index)).collect();
    for &quant in Quant::ALL {
        let squares: f32 =
            round_trip(quant, &values).iter().zip(&values).map(|(a, b)| (a - b).powi(2)).sum();
        let error = (squares / values.len() as f32).sqrt() / 0.02;
        // A group spans about 4.6 deviations, and rounding to a step costs 0.29 of it.
        let even_steps = 0.29 * 4.6 / (1 << quant.format().code_bits()) as f32;
        let allowed = if quant == Quant::Mxfp4 { 2.0 } else { 1.1 };
        assert!(error < allowed * even_steps, "{quant:?}: {error}");
    }
}

#[test]
fn fitting_keeps_constants_and_hides_no_nan() {
    for quant in [Quant::Q8_0, Quant::Q5_0, Quant::Q4_0, Quant::Q4K] {
        for constant in [0.0, 0.5, -0.5] {
            let back = round_trip(quant, &[constant; 256]);
            assert!(
                back.iter().all(|value| (value - constant).abs() < 1e-3),
                "{quant:?}: {back:?}"
            );
        }
        let mut values = [0.1; 256];
        values[77] = f32::NAN;
        assert!(round_trip(quant, &values)[77].is_nan(), "{quant:?}");
    }
}

#[test]
fn random_codes_have_the_deviation_and_no_mean_in_whatever_pieces_they_are_made() {
    for &quant in Quant::ALL {
        let (format, mut values) = (quant.format(), vec![0.0; 256 * 768]);
        let row_bytes = 768 / format.values * format.bytes;
        let (mut whole, mut piece) = (vec![0; 256 * row_bytes], vec![0; 3 * row_bytes]);
        quant.fill_random(5, 0.02, 0..256, &mut whole);
        quant.fill_random(5, 0.02, 7..10, &mut piece);
        assert_eq!(piece, whole[7 * row_bytes..10 * row_bytes], "{quant:?}");
        quant.decode(&whole, &mut values);
        let [mean, square] = [1, 2].map(|power| {
            values.iter().map(|value| (value / 0.02).powi(power)).sum::<f32>() / values.len() as f32
        });
        // Its scale is a power of two.
        let allowed = if quant == Quant::Mxfp4 { 0.42 } else { 0.01 };
        assert!(mean.abs() < 0.01, "{quant:?}: {mean}");
        assert!((square.sqrt() - 1.0).abs() < allowed, "{quant:?}: {square}");
    }
}
