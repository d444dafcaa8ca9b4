//! Reads the weights into their buffers, which stages of the same matrices share.

use std::sync::{Arc, Mutex, Weak};

use wgpu::{Buffer, BufferUsages, MapMode};

use super::product::{PANEL_ROWS, Sheet, Strip};
use crate::Result;
use crate::backend::readers;
use crate::backend::shared::Shared;
use crate::device::wgpu::{Gpu, failure};
use crate::lock::lock;

/// What a thread reads, packs and uploads at a time, unless a panel is larger.
const TASK_BYTES: usize = 8 << 20;

/// A buffer for each sheet, while any stage is awake.
pub type Loaded = Mutex<Weak<Vec<Buffer>>>;

struct Task<'a> {
    strip: Strip,
    sheet: &'a Sheet,
    buffer: &'a Buffer,
    offset: usize,
}

pub fn load(
    gpu: &Gpu,
    shared: &Shared<Loaded>,
    sheets: &[Sheet],
    threads: usize,
) -> Result<Arc<Vec<Buffer>>> {
    let mut loaded = lock(&shared.extra);
    if let Some(buffers) = loaded.upgrade() {
        return Ok(buffers);
    }
    let buffers = sheets.iter().map(|sheet| gpu.storage(sheet.bytes()));
    let buffers = Arc::new(buffers.collect::<Result<Vec<_>>>()?);
    let tasks = tasks(sheets, &buffers);
    let most = tasks.iter().map(|task| task.sheet.strip_bytes(&task.strip)).max().unwrap_or(0);
    let read = readers::share_out(&tasks, threads, |claims| upload(gpu, claims, most));
    shared.check_files().and(read)?;
    *loaded = Arc::downgrade(&buffers);
    Ok(buffers)
}

fn tasks<'a>(sheets: &'a [Sheet], buffers: &'a [Buffer]) -> Vec<Task<'a>> {
    let mut tasks = Vec::new();
    for (sheet, buffer) in sheets.iter().zip(buffers) {
        let (mut offset, panels) = (0, (TASK_BYTES / sheet.packing.panel_bytes()).max(1));
        for strip in sheet.strips.iter().flat_map(|strip| strip.cut(panels * PANEL_ROWS)) {
            let bytes = sheet.strip_bytes(&strip);
            tasks.push(Task { strip, sheet, buffer, offset });
            offset += bytes;
        }
    }
    tasks
}

/// Through one staging buffer, since making those is slow.
fn upload<'a>(gpu: &Gpu, tasks: impl Iterator<Item = &'a Task<'a>>, most: usize) -> Result<()> {
    let staging = gpu.buffer(most, BufferUsages::MAP_WRITE | BufferUsages::COPY_SRC)?;
    let (mut stored, mut packed, mut last) = (Vec::new(), Vec::new(), gpu.submit(|_| Ok(()))?);
    for Task { strip, sheet, buffer, offset } in tasks {
        sheet.packing.read((&strip.tensor, strip.rows.clone()), &mut stored, &mut packed)?;
        let (bytes, size) = (bytemuck::cast_slice(&packed), size_of_val(&packed[..]) as u64);
        gpu.map(&staging, MapMode::Write, size, last)?;
        last = gpu.submit(|encoder| {
            staging.get_mapped_range_mut(..size).map_err(failure)?.copy_from_slice(bytes);
            staging.unmap();
            encoder.copy_buffer_to_buffer(&staging, 0, buffer, *offset as u64, size);
            Ok(())
        })?;
    }
    gpu.finish()
}
