//! Settings of one kind, by name, and the overrides that lie over them.

use std::collections::BTreeMap;

pub type Table<V> = BTreeMap<String, V>;
/// `None` stands for an entry that has been removed.
pub type Overrides<V> = BTreeMap<String, Option<V>>;

/// The config's table, with the overrides laid over it. Each entry of the config that they overrule is logged.
pub fn overlay<V: Clone + PartialEq>(
    kind: &str,
    winner: &str,
    config: &Table<V>,
    overrides: &Overrides<V>,
) -> Table<V> {
    let mut table = config.clone();
    for (name, value) in overrides {
        let overruled = match value {
            Some(value) => table.insert(name.clone(), value.clone()).filter(|old| old != value),
            None => table.remove(name),
        };
        if overruled.is_some() {
            let change = if value.is_some() { "changed" } else { "removed" };
            log::info!("{kind} {name:?} was {change} by RPC, and {winner} wins over the config");
        }
    }
    table
}

/// Adds the change from `before` to `after` to the overrides.
///
/// A change back to what the config has is kept too. The config may have been edited since it was read, as by `save_config`.
pub fn record<V: Clone + PartialEq>(overrides: &mut Overrides<V>, before: &Table<V>, after: &Table<V>) {
    for name in before.keys().chain(after.keys()) {
        if after.get(name) != before.get(name) {
            overrides.insert(name.clone(), after.get(name).cloned());
        }
    }
}

/// Forgets the entries that the overrides add, and that have not taken effect.
pub fn prune<V>(overrides: &mut Overrides<V>, in_effect: &Table<V>) {
    overrides.retain(|name, value| value.is_none() || in_effect.contains_key(name));
}

#[cfg(test)]
mod tests {
    use super::*;

    fn random_table(random: &mut fastrand::Rng) -> Table<u8> {
        let entries = (0..4).map(|_| (random.u8(..6).to_string(), random.u8(..3)));
        entries.collect()
    }

    #[test]
    fn the_overrides_give_the_last_table_over_any_earlier_one() {
        for seed in 0..200 {
            let mut random = fastrand::Rng::with_seed(seed);
            let tables: Vec<_> = (0..6).map(|_| random_table(&mut random)).collect();
            let mut overrides = Overrides::new();
            for pair in tables.windows(2) {
                record(&mut overrides, &pair[0], &pair[1]);
            }
            for config in &tables {
                assert_eq!(
                    overlay("entry", "the test", config, &overrides),
                    tables[5],
                    "seed {seed}"
                );
            }
        }
    }
}
