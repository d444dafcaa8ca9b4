//! What becomes of a pooled vector. It is done once for each text, so the host does it.

#[derive(Debug, Clone)]
pub enum Readout {
    /// A row of `weight` and a bias for each output.
    Dense {
        weight: Vec<f32>,
        bias: Vec<f32>,
    },
    Tanh,
    Sigmoid,
    /// To length 1.
    Normalise,
}

impl Readout {
    pub fn apply(&self, values: Vec<f32>) -> Vec<f32> {
        let dot = |a: &[f32]| {
            a.iter().zip(&values).map(|(&a, &b)| f64::from(a) * f64::from(b)).sum::<f64>()
        };
        match self {
            Self::Dense { weight, bias } => weight
                .chunks(values.len())
                .zip(bias)
                .map(|(row, bias)| dot(row) as f32 + bias)
                .collect(),
            Self::Tanh => values.into_iter().map(f32::tanh).collect(),
            Self::Sigmoid => values.into_iter().map(sigmoid).collect(),
            Self::Normalise => {
                let length = dot(&values).sqrt().max(1e-12) as f32;
                values.into_iter().map(|value| value / length).collect()
            }
        }
    }

    /// Of the result of `steps`, for a vector of this width.
    pub fn width(steps: &[Self], width: usize) -> usize {
        steps.iter().fold(width, |width, step| match step {
            Self::Dense { bias, .. } => bias.len(),
            _ => width,
        })
    }
}

pub fn sigmoid(x: f32) -> f32 {
    1.0 / (1.0 + (-x).exp())
}
