//! `--exclude` and `--include`, as `aws s3` has them: the last pattern that matches a name decides.

use clap::{Arg, ArgAction, ArgMatches, Args, Command, FromArgMatches};
use glob::Pattern;

const EXCLUDE: &str = "exclude";
const INCLUDE: &str = "include";

struct Rule {
    /// The rule's place on the command line.
    position: usize,
    pattern: Pattern,
    includes: bool,
}

/// The rules, in their order. clap's derived parsers would lose the order between the two options.
#[derive(Default)]
pub struct Filter(Vec<Rule>);

impl Filter {
    /// Whether a name, which starts below the folder or the prefix, takes part.
    pub fn allows(&self, name: &str) -> bool {
        let decisive = self.0.iter().rev().find(|rule| rule.pattern.matches(name));
        decisive.is_none_or(|rule| rule.includes)
    }
}

/// Refuses a pattern that could never match, since a useless `--exclude` lets `--delete` take what it was to keep.
fn parse_pattern(text: &str) -> Result<Pattern, String> {
    if ["/", "./", "../", "s3://"].iter().any(|start| text.starts_with(start)) {
        return Err("a pattern starts below the folder or the prefix, as in 'logs/*'".into());
    }
    Pattern::new(text).map_err(|mistake| mistake.to_string())
}

impl Args for Filter {
    fn augment_args(command: Command) -> Command {
        let option = |name, help| {
            let option = Arg::new(name).long(name).help(help).value_name("PATTERN");
            option.action(ArgAction::Append).value_parser(parse_pattern)
        };
        command
            .arg(option(
                EXCLUDE,
                "Leave out the names that match; * also matches a slash",
            ))
            .arg(option(
                INCLUDE,
                "Take the names that match, though an earlier --exclude does",
            ))
    }

    fn augment_args_for_update(command: Command) -> Command {
        Self::augment_args(command)
    }
}

impl FromArgMatches for Filter {
    fn from_arg_matches(matches: &ArgMatches) -> Result<Self, clap::Error> {
        let mut rules = Vec::new();
        for option in [EXCLUDE, INCLUDE] {
            let positions = matches.indices_of(option).into_iter().flatten();
            let patterns = matches.get_many::<Pattern>(option).into_iter().flatten();
            rules.extend(positions.zip(patterns).map(|(position, pattern)| Rule {
                position,
                pattern: pattern.clone(),
                includes: option == INCLUDE,
            }));
        }
        rules.sort_by_key(|rule| rule.position);
        Ok(Self(rules))
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), clap::Error> {
        *self = Self::from_arg_matches(matches)?;
        Ok(())
    }
}
