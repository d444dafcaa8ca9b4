//! The progress bar of a model's downloads.

use std::sync::{Mutex, PoisonError};

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use orihon::{Download, Model, ModelBuilder};

use crate::terminal;

/// One that shows the progress of its downloads.
pub fn builder(source: &str) -> ModelBuilder {
    let bar = DownloadBar::default();
    Model::builder(source).on_download(move |download| bar.update(download))
}

/// The progress of the file that is being downloaded.
#[derive(Default)]
struct DownloadBar(Mutex<Option<(String, ProgressBar)>>);

impl DownloadBar {
    fn update(&self, download: &Download) {
        let mut current = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        current.take_if(|(file, _)| file != download.file());
        let (_, bar) =
            current.get_or_insert_with(|| (download.file().into(), Self::start(download.file())));
        bar.set_position(download.done_bytes());
        if let Some(total) = download.total_bytes() {
            bar.set_length(total);
            if download.done_bytes() >= total {
                bar.finish_and_clear();
            }
        }
    }

    /// The line is for logs, where no bar is drawn.
    fn start(file: &str) -> ProgressBar {
        terminal::note(format_args!("Downloading {file}"));
        let layout = "{wide_bar} {bytes} of {total_bytes}, {bytes_per_sec}, {eta} left";
        let style = ProgressStyle::with_template(layout).expect("the layout is valid");
        ProgressBar::no_length().with_style(style).with_finish(ProgressFinish::AndClear)
    }
}
