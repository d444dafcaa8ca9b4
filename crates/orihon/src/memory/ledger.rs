//! The accounts of a pool: pure arithmetic, which knows no device.

use std::collections::HashMap;

use super::Statistics;
use crate::bytes::Bytes;
use crate::{Error, Result};

/// What a client, or one of its regions or charges, holds.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Holding {
    pub reserved: usize,
    pub committed: usize,
    pub used: usize,
}

struct Account {
    floor: usize,
    cap: usize,
    holding: Holding,
}

pub struct Ledger {
    pub limit: usize,
    accounts: HashMap<u64, Account>,
    next_number: u64,
}

impl Ledger {
    pub fn new(limit: usize) -> Self {
        Self { limit, accounts: HashMap::new(), next_number: 0 }
    }

    /// The number of a new account.
    pub fn open(&mut self, floor: usize, cap: usize) -> Result<u64> {
        if floor > cap {
            let message = format!("a floor of {floor} bytes is above the cap of {cap}");
            return Err(Error::invalid(message));
        }
        if floor > self.unclaimed() {
            return Err(shortage("the floor", floor, self.unclaimed(), "pool's limit", self.limit));
        }
        self.next_number += 1;
        self.accounts.insert(self.next_number, Account { floor, cap, holding: Holding::default() });
        Ok(self.next_number)
    }

    pub fn close(&mut self, number: u64) {
        self.accounts.remove(&number);
    }

    /// Replaces a part of what an account holds, unless it would commit more than it may.
    pub fn exchange(&mut self, number: u64, old: Holding, new: Holding) -> Result<()> {
        let needed = new.committed.saturating_sub(old.committed);
        let available = self.room(number);
        let account = self.accounts.get_mut(&number).expect("an account outlives its holdings");
        let holding = &mut account.holding;
        if needed > available {
            let capped = available == account.cap - holding.committed;
            let (bound, bytes) =
                if capped { ("client's cap", account.cap) } else { ("pool's limit", self.limit) };
            return Err(shortage("committing memory", needed, available, bound, bytes));
        }
        holding.reserved = holding.reserved - old.reserved + new.reserved;
        holding.committed = holding.committed - old.committed + new.committed;
        holding.used = holding.used - old.used + new.used;
        Ok(())
    }

    pub fn of_pool(&self) -> Statistics {
        let holding = Holding {
            reserved: self.sum(|account| account.holding.reserved),
            committed: self.sum(|account| account.holding.committed),
            used: self.sum(|account| account.holding.used),
        };
        Statistics { limit: self.limit, available: self.unclaimed(), holding }
    }

    pub fn of_client(&self, number: u64) -> Statistics {
        let Account { cap, holding, .. } = self.accounts[&number];
        Statistics { limit: self.limit.min(cap), available: self.room(number), holding }
    }

    /// What is neither committed nor held back as a floor.
    fn unclaimed(&self) -> usize {
        self.limit.saturating_sub(self.sum(|account| account.floor.max(account.holding.committed)))
    }

    /// What an account may still commit. A lowered limit wins over its floor.
    fn room(&self, number: u64) -> usize {
        let Account { floor, cap, holding } = self.accounts[&number];
        let uncommitted = self.limit.saturating_sub(self.sum(|account| account.holding.committed));
        let claimable = floor.saturating_sub(holding.committed) + self.unclaimed();
        claimable.min(uncommitted).min(cap - holding.committed)
    }

    fn sum(&self, bytes: impl Fn(&Account) -> usize) -> usize {
        self.accounts.values().map(bytes).sum()
    }
}

fn shortage(what: &str, needed: usize, available: usize, bound: &str, bytes: usize) -> Error {
    Error::out_of_memory(format!(
        "{what} needs {needed} bytes ({}), and {available} ({}) are available under the {bound} \
         of {}",
        Bytes(needed),
        Bytes(available),
        Bytes(bytes)
    ))
}
