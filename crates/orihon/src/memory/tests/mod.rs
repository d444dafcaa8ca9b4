#[cfg(feature = "cuda")]
mod cuda;
mod mirror;
mod random;
mod spy;
mod world;

use std::ops::Range;
use std::thread;

use self::mirror::Marker;
use self::spy::Spy;
use super::timing::time_pages;
use super::{Access, Client, Pool};
use crate::device::host::PAGE_BYTES as PAGE;
use crate::{Device, ErrorKind, Result};

fn unlimited(device: Device) -> (Pool, Client) {
    let pool = Pool::new(device, usize::MAX).unwrap();
    let client = pool.client(0, usize::MAX).unwrap();
    (pool, client)
}

fn kind<T>(result: Result<T>) -> Option<ErrorKind> {
    result.err().map(|error| error.kind())
}

fn far_pages_keep_their_own_contents(device: Device) {
    let (pool, client) = unlimited(device);
    let (marker, page) = (Marker::on(device), pool.smallest_page_bytes());
    let mut region = client.reserve(1 << 40, page).unwrap();
    let offsets = [0, 1 << 31, 1 << 32, (1 << 40) - page];
    for offset in offsets {
        region.commit(offset..offset + page).unwrap();
        marker.write(&mut region, offset, !(offset as u64));
    }
    assert_eq!(offsets.map(|offset| !marker.read(&region, offset) as usize), offsets);
}

#[test]
fn offsets_do_not_wrap() {
    far_pages_keep_their_own_contents(Device::Cpu);
}

#[test]
fn bad_input_is_an_error() {
    const INVALID: Option<ErrorKind> = Some(ErrorKind::InvalidInput);
    let (pool, client) = unlimited(Device::Cpu);
    assert_eq!(kind(pool.client(2, 1)), INVALID);
    for page in [0, PAGE / 2, PAGE + 1, usize::MAX] {
        assert_eq!(kind(client.reserve(PAGE, page)), INVALID);
        assert_eq!(kind(time_pages(Device::Cpu, page)), INVALID);
    }
    for bytes in [1 << 62, usize::MAX - PAGE, usize::MAX] {
        assert_eq!(kind(client.reserve(bytes, PAGE)), Some(ErrorKind::OutOfMemory));
    }
    let mut region = client.reserve(2 * PAGE, PAGE).unwrap();
    let backwards = Range { start: PAGE, end: 0 };
    for range in [1..PAGE, 0..1, 0..3 * PAGE, backwards, 0..usize::MAX] {
        assert_eq!(kind(region.commit(range.clone())), INVALID);
        assert_eq!(kind(region.release(range.clone())), INVALID);
        assert_eq!(kind(region.set_access(range.clone(), Access::Read)), INVALID);
        assert_eq!(kind(region.slice(range.clone())), INVALID);
        assert!(!region.is_committed(range));
    }
    assert_eq!(kind(region.address(2 * PAGE + 1)), INVALID);
    assert_eq!(kind(region.commit_anywhere(usize::MAX)), Some(ErrorKind::OutOfMemory));
    region.commit(0..PAGE).unwrap();
    region.set_access(0..PAGE, Access::Read).unwrap();
    assert_eq!((kind(region.slice(3..9)), kind(region.slice_mut(3..9))), (None, INVALID));
}

#[test]
fn a_refusal_gives_the_bytes_needed_and_available() {
    let pool = Pool::new(Device::Cpu, 4 * PAGE).unwrap();
    let refusal = |cap| {
        let mut region = pool.client(0, cap).unwrap().reserve(5 * PAGE, PAGE).unwrap();
        region.commit(0..5 * PAGE).unwrap_err().to_string()
    };
    assert_eq!(
        refusal(usize::MAX),
        "committing memory needs 327680 bytes (320.0 KiB), and 262144 (256.0 KiB) are available \
         under the pool's limit of 256.0 KiB"
    );
    assert!(refusal(PAGE).ends_with("are available under the client's cap of 64.0 KiB"));
}

#[test]
fn a_commit_that_fails_at_any_call_changes_nothing() {
    let spy = Spy::default();
    let pool = spy.watch(&unlimited(Device::Cpu).0, usize::MAX);
    let mut region = pool.client(0, usize::MAX).unwrap().reserve(6 * PAGE, PAGE).unwrap();
    region.commit(2 * PAGE..3 * PAGE).unwrap();
    region.slice_mut(2 * PAGE..3 * PAGE).unwrap().fill(7);
    let before = (pool.statistics(), spy.seen().pages.clone());
    // Five pages are mapped, and each of the two runs gets its rights in one call.
    for call in 0..7 {
        assert!(spy.failing(Some(call), || region.commit(0..6 * PAGE)).0.is_err());
        assert_eq!((pool.statistics(), spy.seen().pages.clone()), before);
    }
    assert_eq!(spy.failing(Some(7), || region.commit(0..6 * PAGE)), (Ok(()), false));
    assert_eq!(region.slice(2 * PAGE..3 * PAGE).unwrap(), [7; PAGE]);
}

#[test]
fn threads_that_race_for_the_last_pages_give_them_all_back() {
    let spy = Spy::default();
    let pool = spy.watch(&unlimited(Device::Cpu).0, 7 * PAGE);
    let race = |mark: u8| {
        let mut region = pool.client(PAGE, usize::MAX).unwrap().reserve(4 * PAGE, PAGE).unwrap();
        move || {
            for _ in 0..500 {
                region.commit(0..PAGE).expect("the floor");
                region.slice_mut(0..1).unwrap()[0] = mark;
                let outcome = kind(region.commit(0..4 * PAGE));
                assert!(matches!(outcome, None | Some(ErrorKind::OutOfMemory)));
                thread::yield_now();
                assert_eq!(region.slice(0..1).unwrap(), [mark]);
                region.release(0..4 * PAGE).unwrap();
            }
        }
    };
    for racer in [1, 2, 3, 4].map(race).map(thread::spawn) {
        racer.join().unwrap();
    }
    assert!(spy.seen().peak <= 7 * PAGE);
    assert_eq!((spy.seen().bytes(), pool.statistics().available_bytes()), (0, 7 * PAGE));
}

#[test]
fn fragmentation_is_the_share_that_is_not_used() {
    let (pool, client) = unlimited(Device::Cpu);
    let mut region = client.reserve(4 * PAGE, PAGE).unwrap();
    assert_eq!(pool.statistics().fragmentation(), 0.0);
    region.commit(0..4 * PAGE).unwrap();
    region.set_used(PAGE);
    assert_eq!(pool.statistics().fragmentation(), 0.75);
}

#[test]
fn pages_are_timed() {
    let (commit, release) = time_pages(Device::Cpu, PAGE).unwrap();
    assert!(commit > 0.0 && release > 0.0);
}

#[cfg(target_os = "linux")]
#[test]
fn the_host_takes_memory_when_it_is_touched_and_gets_it_back() {
    const BYTES: usize = 4 << 20;
    let mut region = unlimited(Device::Cpu).1.reserve(BYTES, PAGE).unwrap();
    let start = region.start() as usize;
    assert!(start.is_multiple_of(2 << 20));
    let resident = || {
        let mut flags = vec![0u8; BYTES / 4096];
        // SAFETY: there is a flag for each of the system's pages, which are at least that large.
        let page = unsafe {
            assert_eq!(libc::mincore(start as *mut _, BYTES, flags.as_mut_ptr()), 0);
            libc::sysconf(libc::_SC_PAGESIZE) as usize
        };
        flags.iter().filter(|flag| *flag & 1 == 1).count() * page
    };
    region.commit(0..BYTES).unwrap();
    assert_eq!(resident(), 0);
    // SAFETY: all of it is committed host memory.
    unsafe { region.host_mut() }.fill(1);
    assert_eq!(resident(), BYTES);
    region.release(PAGE..BYTES).unwrap();
    // SAFETY: the first page is still committed.
    assert_eq!((resident(), unsafe { region.host() }[PAGE - 1]), (PAGE, 1));
}
