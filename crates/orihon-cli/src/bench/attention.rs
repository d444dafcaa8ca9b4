//! `orihon bench attention`: the speed of the attention kernels.

use std::fs;
use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use clap::Args;
use orihon::internal::{
    Measurement, Rig, Sample, Workload, attention_samples, attention_workloads, prepare_workloads,
};
use serde_json::{Value, json};

use crate::options::DeviceOptions;
use crate::terminal::{note, print};

#[derive(Args)]
pub struct AttentionBench {
    /// Only the rows whose names contain one of these [default: all]
    #[arg(long, value_name = "TEXT,...", value_delimiter = ',')]
    rows: Vec<String>,
    /// On an H100 or H200, use the kernels of other GPUs
    #[arg(long)]
    no_hopper: bool,
    /// Print one JSON object instead of a table
    #[arg(long)]
    json: bool,
    /// Time nothing, but write inputs and outputs here as raw f32, and list them as JSON
    #[arg(long, value_name = "FOLDER", conflicts_with = "rows")]
    samples: Option<PathBuf>,
    #[command(flatten)]
    hardware: DeviceOptions,
}

impl AttentionBench {
    pub fn execute(self) -> Result<()> {
        let threads = self.hardware.threads.map(NonZeroUsize::get);
        let rig = Rig::open(self.hardware.device, threads, !self.no_hopper)?;
        if let Some(folder) = &self.samples {
            return write_samples(&rig, folder);
        }
        let workloads = self.chosen(attention_workloads(&rig))?;
        note(format_args!("Running on {}", rig.context));
        prepare_workloads(&rig, &workloads);
        let width = workloads.iter().map(|workload| workload.name.len()).max().unwrap_or(0);
        if !self.json {
            print(format_args!("{:width$}  microseconds   TFLOP/s      GB/s  kernels\n", "row"))?;
        }
        let mut rows = Vec::new();
        for workload @ Workload { name, .. } in &workloads {
            let Measurement { seconds, flops_per_second, bytes_per_second, kernels } =
                workload.measure(&rig).with_context(|| format!("cannot measure {name}"))?;
            if !self.json {
                let (time, flops, bytes) =
                    (seconds * 1e6, flops_per_second / 1e12, bytes_per_second / 1e9);
                print(format_args!(
                    "{name:width$}{time:14.1}{flops:10.3}{bytes:10.1}  {kernels}\n"
                ))?;
            }
            rows.push(json!({
                "name": name,
                "seconds": seconds,
                "flops_per_second": flops_per_second,
                "bytes_per_second": bytes_per_second,
                "kernels": kernels,
            }));
        }
        let report = json!({ "device": rig.context.to_string(), "rows": rows });
        if self.json { print(format_args!("{report}\n")) } else { Ok(()) }
    }

    fn chosen(&self, mut workloads: Vec<Workload>) -> Result<Vec<Workload>> {
        let names = Vec::from_iter(workloads.iter().map(|workload| workload.name.as_str()));
        for text in &self.rows {
            ensure!(
                names.iter().any(|name| name.contains(text)),
                "no row's name contains {text:?}; on this device they are: {}",
                names.join(", ")
            );
        }
        let wanted = |name: &str| self.rows.iter().any(|text| name.contains(text));
        workloads.retain(|workload| self.rows.is_empty() || wanted(&workload.name));
        Ok(workloads)
    }
}

fn write_samples(rig: &Rig, folder: &Path) -> Result<()> {
    let mut listed = Vec::new();
    for Sample { name, causal, scale, kernels, tensors } in attention_samples(rig)? {
        let mut entry = json!({"name": name, "causal": causal, "scale": scale, "kernels": kernels});
        for (tensor, shape, numbers) in tensors {
            let file = format!("{}-{tensor}.f32", listed.len());
            let bytes = Vec::from_iter(numbers.into_iter().flat_map(f32::to_ne_bytes));
            fs::write(folder.join(&file), bytes)
                .with_context(|| format!("cannot write {file} in {}", folder.display()))?;
            entry[tensor] = json!({ "file": file, "shape": shape });
        }
        listed.push(entry);
    }
    print(format_args!("{}\n", Value::from(listed)))
}
