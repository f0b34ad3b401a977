//! An Avro schema, read from its JSON: the layout of its datums, and its Kafka Connect form.

use std::collections::BTreeMap;
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use hashbrown::HashMap;
use serde_json::Value as Json;

use crate::decode::schema::{Connect, Schema};
use crate::decode::shape::Shape;
use crate::{fault, limits};

/// Named types that refer to each other can spell out a schema of any size.
const MAX_EXPANDED_TYPES: usize = 100_000;

pub(super) type NodeId = u32;

pub(super) enum Node {
    Null,
    Bool,
    Long,
    Float,
    Double,
    Bytes,
    String,
    Fixed(usize),
    Enum(Vec<String>),
    Array(NodeId),
    Map(NodeId),
    Union(Vec<NodeId>),
    Record(Arc<Shape>, Vec<NodeId>),
}

pub struct AvroSchema {
    pub(super) nodes: Vec<Node>,
    pub(super) root: NodeId,
    pub(super) is_key: bool,
    connect: Schema,
}

impl AvroSchema {
    /// `references` are the schemas that define the names that this one uses, each after those that it needs.
    pub fn parse(text: &str, references: &[String]) -> Result<AvroSchema> {
        let parse = || {
            let documents = references.iter().map(String::as_str).chain([text]).map(serde_json::from_str);
            let documents: Vec<Json> = documents.collect::<Result<_, _>>()?;
            let mut compiler = Compiler::default();
            let root = documents.iter().try_fold(0, |_, document| compiler.node(document, ""))?;
            let connect = compiler.connect(root, &mut Vec::new(), &mut 0)?;
            let is_key = connect.name.as_ref().is_some_and(|name| name.ends_with("Key"));
            Ok(AvroSchema { nodes: compiler.nodes, root, is_key, connect: Schema::new(&connect) })
        };
        parse().map_err(|error: anyhow::Error| fault!(Input, "the Avro schema is not valid: {error:#}"))
    }

    pub(in crate::decode) fn connect(&self) -> &Schema {
        &self.connect
    }
}

#[derive(Default)]
struct Compiler<'a> {
    nodes: Vec<Node>,
    /// Each node's own JSON, and its full name if it has one.
    sources: Vec<(&'a Json, Option<String>)>,
    named: HashMap<String, NodeId>,
}

impl<'a> Compiler<'a> {
    fn node(&mut self, json: &'a Json, namespace: &str) -> Result<NodeId> {
        let kind = match json {
            Json::String(kind) => kind.as_str(),
            Json::Array(_) => "union",
            _ => match &json["type"] {
                Json::String(kind) => kind.as_str(),
                Json::Null => bail!("a type is missing"),
                inner => return self.node(inner, namespace),
            },
        };
        if let Some(id) = self
            .named
            .get(&format!("{namespace}.{kind}"))
            .or(self.named.get(kind))
            .filter(|_| json.get("name").is_none())
        {
            return Ok(*id);
        }
        let own_namespace = json["namespace"].as_str().unwrap_or(namespace);
        let qualify = |name: &str| {
            if name.contains('.') || own_namespace.is_empty() {
                name.to_owned()
            } else {
                format!("{own_namespace}.{name}")
            }
        };
        let name = json["name"].as_str().filter(|_| matches!(kind, "record" | "error" | "enum" | "fixed")).map(qualify);
        let namespace =
            name.as_ref().map_or(namespace, |name| name.rsplit_once('.').map_or("", |(namespace, _)| namespace));

        let id = self.nodes.len() as NodeId;
        self.nodes.push(Node::Null);
        self.sources.push((json, name.clone()));
        self.named.extend(name.clone().map(|name| (name, id)));
        let list = |member: &str| json[member].as_array().with_context(|| format!("a {kind} has no {member}"));
        let text = |json: &Json| json.as_str().map(str::to_owned).context("a name is not a string");
        self.nodes[id as usize] = match (kind, json) {
            ("null", _) => Node::Null,
            ("boolean", _) => Node::Bool,
            ("int" | "long", _) => Node::Long,
            ("float", _) => Node::Float,
            ("double", _) => Node::Double,
            ("bytes", _) => Node::Bytes,
            ("string", _) => Node::String,
            ("fixed", _) => Node::Fixed(json["size"].as_u64().context("a fixed has no size")?.try_into()?),
            ("enum", _) => Node::Enum(list("symbols")?.iter().map(text).collect::<Result<_>>()?),
            ("array", _) => Node::Array(self.node(&json["items"], namespace)?),
            ("map", _) => Node::Map(self.node(&json["values"], namespace)?),
            (_, Json::Array(branches)) => {
                ensure!(!branches.iter().any(Json::is_array), "a union holds a union");
                Node::Union(branches.iter().map(|branch| self.node(branch, namespace)).collect::<Result<_>>()?)
            }
            ("record" | "error", _) => {
                let fields = list("fields")?;
                ensure!(fields.len() <= 4 * limits::COLUMNS, "a record is past the limit of 2,000 columns");
                let names = fields.iter().map(|field| text(&field["name"])).collect::<Result<_>>()?;
                Node::Record(
                    Shape::new(names),
                    fields.iter().map(|field| self.node(&field["type"], namespace)).collect::<Result<_>>()?,
                )
            }
            _ => bail!("the type {kind:?} is unknown"),
        };
        Ok(id)
    }

    /// A node as Kafka Connect describes it. What Connect has no form for gets no carrier, and is kept as JSON.
    fn connect(&self, id: NodeId, path: &mut Vec<NodeId>, expanded: &mut usize) -> Result<Connect> {
        *expanded += 1;
        ensure!(*expanded <= MAX_EXPANDED_TYPES, "it spells out more than {MAX_EXPANDED_TYPES} types");
        ensure!(path.len() <= 2 * limits::NESTING, "it nests deeper than the limit of {} levels", limits::NESTING);
        if path.contains(&id) {
            return Ok(Connect::default());
        }
        path.push(id);
        let (json, full_name) = &self.sources[id as usize];
        let mut inner = |id: &NodeId| self.connect(*id, path, expanded);
        let mut connect = Connect {
            name: logical_name(json).or(full_name.clone()),
            parameters: Some(parameters(json)),
            ..Connect::default()
        };
        let carrier = match &self.nodes[id as usize] {
            Node::Null => "",
            Node::Bool => "boolean",
            Node::Long if json == &"long" || json["type"] == "long" => "int64",
            Node::Long => json["connect.type"].as_str().unwrap_or("int32"),
            Node::Float => "float",
            Node::Double => "double",
            Node::Bytes | Node::Fixed(_) => "bytes",
            Node::String | Node::Enum(_) => "string",
            Node::Map(values) => {
                connect.keys = Some(Box::new(Connect { carrier: "string".to_owned(), ..Connect::default() }));
                connect.values = Some(Box::new(inner(values)?));
                "map"
            }
            Node::Array(items) => {
                let mut items = inner(items)?;
                let is_entry = items.name.as_ref().is_some_and(|name| name.ends_with("MapEntry"))
                    || json["items"]["connect.internal.type"] == "MapEntry";
                if is_entry && items.fields.len() == 2 {
                    (connect.values, connect.keys) =
                        (items.fields.pop().map(Box::new), items.fields.pop().map(Box::new));
                    "map"
                } else {
                    connect.items = Some(Box::new(items));
                    "array"
                }
            }
            Node::Record(shape, fields) => {
                let field = |(name, id): (&String, &NodeId)| Ok(Connect { field: name.clone(), ..inner(id)? });
                connect.fields = shape.names.iter().zip(fields).map(field).collect::<Result<_>>()?;
                "struct"
            }
            Node::Union(branches) => {
                let filled: Vec<_> =
                    branches.iter().filter(|id| !matches!(self.nodes[**id as usize], Node::Null)).collect();
                let only = if let [only] = filled[..] { inner(only)? } else { Connect::default() };
                path.pop();
                return Ok(Connect { optional: filled.len() < branches.len(), ..only });
            }
        };
        connect.carrier = carrier.to_owned();
        connect.default = json.get("connect.default").map(|_| serde::de::IgnoredAny);
        path.pop();
        Ok(connect)
    }
}

fn logical_name(json: &Json) -> Option<String> {
    json["connect.name"].as_str().map(str::to_owned).or_else(|| Some(format!("avro.{}", json["logicalType"].as_str()?)))
}

fn parameters(json: &Json) -> BTreeMap<String, Json> {
    match json["connect.parameters"].as_object() {
        // Beside these, Confluent's converter writes a precision of 64 for any decimal that has none.
        Some(own) => own.clone().into_iter().collect(),
        None => BTreeMap::from([
            ("scale".to_owned(), json.get("scale").cloned().unwrap_or(0.into())),
            ("connect.decimal.precision".to_owned(), json["precision"].clone()),
        ]),
    }
}
