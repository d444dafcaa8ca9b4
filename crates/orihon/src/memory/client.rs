//! A share of a pool.

use std::fmt;
use std::sync::Arc;

use super::ledger::Holding;
use super::{Pool, Region, Statistics};
use crate::Result;

/// One user of a [`Pool`], with its floor and cap. Clones share them. The floor goes back to the
/// pool once every clone and every [`Region`] made from one is dropped.
#[derive(Clone)]
pub struct Client(Arc<Membership>);

struct Membership {
    pool: Pool,
    account: u64,
}

/// An entry in a client's account, which dropping takes out again.
#[derive(Debug)]
pub struct Charge {
    client: Client,
    holding: Holding,
}

impl Client {
    /// Reserves addresses for `bytes`, rounded up to whole pages, and commits nothing. `page_bytes`
    /// is any multiple of [`Pool::smallest_page_bytes`]. Addresses may far exceed the limit.
    pub fn reserve(&self, bytes: usize, page_bytes: usize) -> Result<Region> {
        Region::reserve(self, bytes, page_bytes)
    }

    /// This client's own accounts.
    pub fn statistics(&self) -> Statistics {
        self.0.pool.ledger().of_client(self.0.account)
    }

    /// Counts memory that was allocated elsewhere as committed and used.
    pub(crate) fn charge(&self, bytes: usize) -> Result<Charge> {
        let mut charge = Charge { client: self.clone(), holding: Holding::default() };
        charge.resize(bytes).map(|()| charge)
    }

    pub(crate) fn pool(&self) -> &Pool {
        &self.0.pool
    }

    pub(super) fn open(pool: &Pool, floor: usize, cap: usize) -> Result<Self> {
        let account = pool.ledger().open(floor, cap)?;
        Ok(Self(Arc::new(Membership { pool: pool.clone(), account })))
    }
}

impl Charge {
    pub fn bytes(&self) -> usize {
        self.holding.committed
    }

    pub fn resize(&mut self, bytes: usize) -> Result<()> {
        self.set(Holding { reserved: 0, committed: bytes, used: bytes })
    }

    /// It can fail only if more is committed than before.
    pub(super) fn set(&mut self, holding: Holding) -> Result<()> {
        let Membership { pool, account } = &*self.client.0;
        pool.ledger().exchange(*account, self.holding, holding)?;
        self.holding = holding;
        Ok(())
    }
}

impl Drop for Charge {
    fn drop(&mut self) {
        let _giving_back_succeeds = self.set(Holding::default());
    }
}

impl Drop for Membership {
    fn drop(&mut self) {
        self.pool.ledger().close(self.account);
    }
}

impl fmt::Debug for Client {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Client").field(&self.statistics()).finish()
    }
}
