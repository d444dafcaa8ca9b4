//! Heads of more than 256 columns, for which kernels cut their keys finer and their values in parts.

use super::Trials;
use crate::attention::DataType::{Bf16, F16};
use crate::trials::{Case, Form};

pub fn add(trials: &mut Trials) {
    let heads = |data_type, key_size, value_size, form| {
        let case = Case::new(data_type, [4, 2], key_size, &[(70, 170), (33, 33)]);
        Case { value_size, form, window: Some((100, 0)), ..case }
    };
    trials.case("heads of 512 in pages of 64", heads(Bf16, 512, 512, Form::Paged(64)));
    trials.case("heads of 512 in pages of 8", heads(F16, 512, 512, Form::Paged(8)));
    trials.case("heads of 328 with values of 40", heads(F16, 328, 40, Form::Ragged));
    trials.case("heads of 448 with values of 400", heads(Bf16, 448, 400, Form::Ragged));
}
