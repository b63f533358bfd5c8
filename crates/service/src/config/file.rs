//! Reads the configuration file, and says where in it a mistake is and what would be right.

use std::path::Path;
use std::str::FromStr;

use serde::Deserialize;
use serde::de::{self, Deserializer};
use toml::de::DeTable;

use super::Config;
use crate::Error;

impl Config {
    /// The settings of a TOML file, overridden by those of `flags`, if they go together.
    pub fn load(path: Option<&Path>, flags: Self) -> Result<Self, Error> {
        let Some(path) = path else { return flags.check(|_| None).map(|()| flags) };
        let action = format!("read {}", path.display());
        let bytes = std::fs::read(path)
            .map_err(|error| Error::new(&action, error, "check the path given to --config"))?;
        let text = String::from_utf8(bytes)
            .map_err(|_| Error::new(&action, "it is not UTF-8", "save it as UTF-8"))?;
        let line_at = |offset: usize| text.as_bytes()[..offset].split(|&byte| byte == b'\n').count();
        let file: Self = toml::from_str(&text).map_err(|error| {
            let line = error.span().map_or(1, |span| line_at(span.start));
            let (cause, remedy) = explain(&error.message().replace('\n', ", "));
            Error::new(&action, format!("line {line}: {cause}"), remedy)
        })?;
        let given = flags.effective();
        let config = file.under(flags);
        config.check(|blamed| {
            let keys = DeTable::parse(&text).ok()?.into_inner();
            let is_from_file = blamed == "scaling" || !given.contains_key(blamed);
            let key = keys.keys().find(|key| is_from_file && key.get_ref() == blamed)?;
            Some(format!(", from {} line {}", path.display(), line_at(key.span().start)))
        })?;
        Ok(config)
    }
}

/// Turns the parser's message into a cause and a remedy.
fn explain(message: &str) -> (String, String) {
    let quoted = Vec::from_iter(message.split('`').skip(1).step_by(2));
    match quoted.split_first().filter(|_| message.starts_with("unknown field")) {
        Some((key, known)) => {
            // The spellings with an underscore are only aliases.
            let known = Vec::from_iter(known.iter().copied().filter(|name| !name.contains('_')));
            let cause =
                format!("unknown key `{key}`: the nearest is `{}`", nearest(key, known.iter().copied()));
            (cause, format!("the keys there are {}", known.join(", ")))
        }
        // No other key is a list of tables.
        None if message == "invalid type: map, expected a sequence" => {
            ("[rule] has single brackets".into(), "write [[rule]], once above each rule".into())
        }
        None if message.starts_with("invalid value") || message.starts_with("missing") => {
            (message.into(), "`tasio serve --help` describes the keys".into())
        }
        None => (message.into(), "the file is TOML: quote any value that is not a plain number".into()),
    }
}

/// The choice that is most like `text`.
pub(super) fn nearest<'a>(text: &str, choices: impl IntoIterator<Item = &'a str>) -> &'a str {
    let text = text.trim().to_lowercase();
    // Of those that are as few edits away, the one that begins most alike.
    let likeness =
        |choice| strsim::jaro_winkler(&text, choice) - strsim::damerau_levenshtein(&text, choice) as f64;
    choices.into_iter().max_by(|one, other| likeness(*one).total_cmp(&likeness(*other))).unwrap_or_default()
}

/// Reads one of a few names.
pub(super) fn choose<T, const N: usize>(text: &str, choices: [(&str, T); N]) -> Result<T, String> {
    let names = choices.each_ref().map(|&(name, _)| name);
    let chosen = choices.into_iter().find(|(name, _)| text.trim().eq_ignore_ascii_case(name));
    let advice = || format!("the nearest is `{}`, of {}", nearest(text, names), names.join(", "));
    chosen.map(|(_, choice)| choice).ok_or_else(advice)
}

/// A value's items as they would be typed in flags: a list gives several, and a number is its digits.
pub(super) fn words<'de, D: Deserializer<'de>>(input: D) -> Result<Vec<String>, D::Error> {
    let word = |value: toml::Value| value.as_str().map_or_else(|| value.to_string(), String::from);
    Ok(match toml::Value::deserialize(input)? {
        toml::Value::Array(items) => items.into_iter().map(word).collect(),
        value => vec![word(value)],
    })
}

pub(super) fn parse<T: FromStr<Err = String>, E: de::Error>(word: &str) -> Result<T, E> {
    word.parse().map_err(|advice: String| invalid(word, &advice))
}

pub(super) fn required<'de, D: Deserializer<'de>, T: FromStr<Err = String>>(input: D) -> Result<T, D::Error> {
    parse(&String::deserialize(input)?)
}

pub(super) fn one<'de, D: Deserializer<'de>, T: FromStr<Err = String>>(
    input: D,
) -> Result<Option<T>, D::Error> {
    required(input).map(Some)
}

pub(super) fn many<'de, D: Deserializer<'de>, T: FromStr<Err = String>>(
    input: D,
) -> Result<Vec<T>, D::Error> {
    words(input)?.iter().map(|word| parse(word)).collect()
}

pub(super) fn joined<'de, D: Deserializer<'de>, T: FromStr<Err = String>>(
    input: D,
) -> Result<Option<T>, D::Error> {
    parse(&words(input)?.join(",")).map(Some)
}

pub(super) fn switch<'de, D: Deserializer<'de>>(input: D) -> Result<bool, D::Error> {
    let word = words(input)?.join(",");
    choose(&word, [("true", true), ("false", false)]).map_err(|advice| invalid(&word, &advice))
}

fn invalid<E: de::Error>(word: &str, advice: &str) -> E {
    E::custom(format!("invalid value '{}': {advice}", word.escape_debug()))
}
