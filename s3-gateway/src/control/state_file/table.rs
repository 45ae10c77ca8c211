//! Settings of one kind, by name, and the overrides that lie over them.

use std::collections::BTreeMap;

pub type Table<V> = BTreeMap<String, V>;
/// `None` stands for an entry of the config that has been removed.
pub type Overrides<V> = BTreeMap<String, Option<V>>;

/// The config's table, with the overrides laid over it. Each entry of the config that they overrule is logged.
pub fn overlay<V: Clone + PartialEq>(kind: &str, config: &Table<V>, overrides: &Overrides<V>) -> Table<V> {
    let mut table = config.clone();
    for (name, value) in overrides {
        let overruled = match value {
            Some(value) => table.insert(name.clone(), value.clone()).filter(|old| old != value),
            None => table.remove(name),
        };
        if overruled.is_some() {
            let change = if value.is_some() { "changed" } else { "removed" };
            log::info!("{kind} {name:?} was {change} by RPC, and the state wins over the config");
        }
    }
    table
}

/// Adds the change from `before` to `after` to the overrides. An entry that is back to the config's needs none.
pub fn record<V: Clone + PartialEq>(
    overrides: &mut Overrides<V>,
    config: &Table<V>,
    before: &Table<V>,
    after: &Table<V>,
) {
    for name in before.keys().chain(after.keys()) {
        let value = after.get(name);
        if value == before.get(name) {
            continue;
        }
        if value == config.get(name) {
            overrides.remove(name);
        } else {
            overrides.insert(name.clone(), value.cloned());
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn random_table(random: &mut fastrand::Rng) -> Table<u8> {
        let entries = (0..4).map(|_| (random.u8(..6).to_string(), random.u8(..3)));
        entries.collect()
    }

    #[test]
    fn the_overrides_are_exactly_the_difference_from_the_config() {
        for seed in 0..200 {
            let mut random = fastrand::Rng::with_seed(seed);
            let config = random_table(&mut random);
            let mut overrides = Overrides::new();
            let mut current = config.clone();
            for _ in 0..5 {
                let next = random_table(&mut random);
                record(&mut overrides, &config, &current, &next);
                assert_eq!(overlay("entry", &config, &overrides), next, "seed {seed}");
                current = next;
            }
            record(&mut overrides, &config, &current, &config);
            assert_eq!(overrides, Overrides::new(), "seed {seed}");
        }
    }
}
