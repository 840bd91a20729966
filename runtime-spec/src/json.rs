//! The one way JSON gets in.

use serde::de::value::{MapDeserializer, SeqDeserializer};
use serde::de::{DeserializeOwned, Deserializer, IntoDeserializer, Visitor};
use serde_json::Value;

use crate::error::{Error, Result, invalid};

/// The largest document accepted. It is also ttrpc's frame limit, which bounds an exec's spec.
pub const MAX_JSON_BYTES: usize = 4 << 20;

pub(crate) fn parse<T: DeserializeOwned>(bytes: &[u8]) -> Result<T> {
    if bytes.len() > MAX_JSON_BYTES {
        return Err(Error::TooLarge);
    }
    let bytes = bytes.strip_prefix(b"\xef\xbb\xbf").unwrap_or(bytes);
    let mut document: Value = serde_json::from_slice(bytes).map_err(Error::Syntax)?;
    if !document.is_object() {
        return Err(invalid("top level", "must be an object"));
    }
    normalise(&mut document)
        .map_err(|path| invalid(path.trim_start_matches('.'), "contains a NUL byte"))?;
    serde_path_to_error::deserialize(AnyCase(document))
        .map_err(|error| invalid(error.path(), error.inner()))
}

/// Drops `null` members, which Go writes for empty lists. Fails with the path of a string that a
/// system call would cut short.
fn normalise(value: &mut Value) -> std::result::Result<(), String> {
    match value {
        Value::String(text) if text.contains('\0') => Err(String::new()),
        Value::Array(items) => items.iter_mut().enumerate().try_for_each(|(index, item)| {
            normalise(item).map_err(|path| format!("[{index}]{path}"))
        }),
        Value::Object(members) => {
            members.retain(|_, member| !member.is_null());
            // Annotations are free text. Whatever reads one checks it.
            members
                .iter_mut()
                .filter(|(key, _)| !key.eq_ignore_ascii_case("annotations"))
                .try_for_each(|(key, member)| {
                    let checked =
                        if key.contains('\0') { Err(String::new()) } else { normalise(member) };
                    checked.map_err(|path| format!(".{}{path}", key.escape_debug()))
                })
        }
        _ => Ok(()),
    }
}

/// Go writes an empty string for one that is not set.
pub(crate) fn non_empty(text: String) -> Option<String> {
    (!text.is_empty()).then_some(text)
}

/// Matches the names of fields in any letter case, as Go does. Otherwise `readOnly` would be passed
/// over as an unknown field, and a protection with it.
struct AnyCase(Value);

impl<'de> Deserializer<'de> for AnyCase {
    type Error = serde_json::Error;

    fn deserialize_any<V: Visitor<'de>>(self, visitor: V) -> serde_json::Result<V::Value> {
        self.deserialize_struct("", &[], visitor)
    }

    fn deserialize_struct<V: Visitor<'de>>(
        self,
        _: &str,
        fields: &[&str],
        visitor: V,
    ) -> serde_json::Result<V::Value> {
        match self.0 {
            Value::Object(members) => {
                let members = members.into_iter().map(|(key, value)| {
                    let field = fields.iter().find(|field| field.eq_ignore_ascii_case(&key));
                    (field.map_or(key, |field| (*field).to_owned()), Self(value))
                });
                visitor.visit_map(MapDeserializer::new(members))
            }
            Value::Array(items) => {
                visitor.visit_seq(SeqDeserializer::new(items.into_iter().map(Self)))
            }
            plain => plain.deserialize_any(visitor),
        }
    }

    /// The nulls have been dropped.
    fn deserialize_option<V: Visitor<'de>>(self, visitor: V) -> serde_json::Result<V::Value> {
        visitor.visit_some(self)
    }

    fn deserialize_enum<V: Visitor<'de>>(
        self,
        name: &'static str,
        variants: &'static [&'static str],
        visitor: V,
    ) -> serde_json::Result<V::Value> {
        self.0.deserialize_enum(name, variants, visitor)
    }

    serde::forward_to_deserialize_any! {
        bool i8 i16 i32 i64 u8 u16 u32 u64 f32 f64 char str string bytes byte_buf unit unit_struct
        newtype_struct seq tuple tuple_struct map identifier ignored_any
    }
}

impl IntoDeserializer<'_, serde_json::Error> for AnyCase {
    type Deserializer = Self;

    fn into_deserializer(self) -> Self {
        self
    }
}
