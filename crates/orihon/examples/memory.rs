//! Two caches take turns in one pool. Pass `cuda` to put them on a GPU.

use orihon::memory::Pool;
use orihon::{Device, ErrorKind};

const MIB: usize = 1 << 20;

fn main() -> orihon::Result<()> {
    let device = std::env::args().nth(1).map_or(Ok(Device::Cpu), |name| name.parse())?;
    let pool = Pool::new(device, 64 * MIB)?;
    let page = (2 * MIB).next_multiple_of(pool.smallest_page_bytes());

    // Addresses cost nothing, so each cache has more than the pool could ever fill.
    let mut chat = pool.client(8 * MIB, usize::MAX)?.reserve(1024 * MIB, page)?;
    let mut batch = pool.client(0, usize::MAX)?.reserve(1024 * MIB, page)?;

    // The batch can take all but the chat's floor.
    batch.commit(0..56 * MIB)?;
    let first = chat.commit_anywhere(8 * MIB)?;
    let refusal = chat.commit_anywhere(16 * MIB).unwrap_err();
    assert_eq!(refusal.kind(), ErrorKind::OutOfMemory);
    println!("{refusal}");

    // What one releases, the other can commit.
    batch.release(16 * MIB..56 * MIB)?;
    chat.commit_anywhere(16 * MIB)?;
    match pool.device() {
        Device::Cpu => chat.slice_mut(first)?.fill(1),
        _ => println!("give your kernels the address {:#x}", chat.address(first.start)?),
    }

    drop(batch);
    assert_eq!(pool.statistics().committed_bytes(), 24 * MIB);
    Ok(())
}
