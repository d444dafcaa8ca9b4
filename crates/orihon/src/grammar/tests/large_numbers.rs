//! Bounds and listed values that an f64 or an i64 cannot hold.

use super::*;

fn constraint(schema: &Value, strict: bool) -> Constraint {
    let make = if strict { Constraint::json_schema } else { Constraint::lenient_json_schema };
    make(schema.to_string())
}

#[test]
fn the_bounds_of_a_machines_types_leave_a_tools_schema_in_force() {
    for own in [
        json!({"type": "integer", "minimum": i64::MIN, "maximum": i64::MAX}),
        json!({"type": "integer", "exclusiveMinimum": i64::MIN, "exclusiveMaximum": u64::MAX}),
        json!({"type": "number", "minimum": f32::MIN, "maximum": f32::MAX}),
        json!({"type": "number", "minimum": f64::MIN}),
    ] {
        let schema = json!({"properties": {"a": {"type": "array", "items": own}}});
        for (syntax, strict) in Syntax::all().flat_map(|syntax| [(syntax, false), (syntax, true)]) {
            let tools = [Tool::new("f").parameters(schema.to_string()).strict(strict)];
            let rig = Rig { choice: ToolChoice::Required, ..Rig::chat(syntax, true, &tools) };
            let start = rig.start(None).unwrap();
            let taken = [json!([42, -9_223_372_036_854_770_001_i64]), json!(["a"])]
                .map(|a| rig.takes(start.clone(), &syntax.write(&[("f", json!({"a": a}))])));
            assert_eq!(taken, [true, false], "{}, {strict}: {own}", syntax.name);
        }
    }
}

#[test]
fn only_a_lenient_schema_loses_a_floats_range() {
    let (rig, schema) = (Rig::plain(), json!({"minimum": f32::MIN, "maximum": f32::MAX}));
    for strict in [false, true] {
        let start = rig.start(Some(&constraint(&schema, strict))).unwrap();
        assert_eq!(rig.takes(start, "1e39"), !strict);
    }
}

#[test]
fn a_large_bound_is_never_overstepped_and_is_nearly_reached() {
    let rig = Rig::plain();
    let limits =
        [("minimum", -1), ("exclusiveMinimum", -1), ("maximum", 1), ("exclusiveMaximum", 1)];
    for seed in 0..24 {
        // llguidance cannot count up to infinity from 19 digits, so the other end is closed too.
        let bound = i128::from(random::bits(seed, 0) as i64 >> (seed % 12));
        for (kind, (key, outward)) in
            ["integer", "number"].into_iter().flat_map(|kind| limits.map(|limit| (kind, limit)))
        {
            let mut schema = json!({"type": kind, "minimum": i64::MIN, "maximum": i64::MAX});
            schema[key] = json!(bound);
            let start = rig.start(Some(&constraint(&schema, seed < 12))).unwrap();
            let nearest_outside = i128::from(!key.starts_with("exclusive"));
            let taken = [-2048, nearest_outside]
                .map(|step| rig.takes(start.clone(), &(bound + step * outward).to_string()));
            assert_eq!(taken, [true, false], "{schema}");
        }
    }
}

#[test]
fn a_listed_number_is_never_rounded() {
    let (rig, id, largest) = (Rig::plain(), 1_234_567_890_123_456_789_i64, (1_i64 << 53) - 1);
    for (schema, text) in [
        (json!({"type": "integer", "enum": [1, id]}), id.to_string()),
        (json!({"items": {"const": {"a": [-id]}}}), format!(r#"[{{"a": [-{id}]}}]"#)),
    ] {
        let refusal = rig.start(Some(&constraint(&schema, true))).err().unwrap().to_string();
        assert!(refusal.contains(&id.to_string()), "{refusal}");
        assert!(rig.takes(rig.start(Some(&constraint(&schema, false))).unwrap(), &text), "{text}");
    }
    let exact = rig.start(Some(&constraint(&json!({"const": largest}), true))).unwrap();
    assert!(rig.takes(exact, &largest.to_string()));

    let schema = json!({"properties": {"a": {"const": id}}});
    for (format, is_written) in [("hermes", false), ("qwen-xml", false), ("gemma", true)] {
        let taken = strict_call(format, &schema, json!({"a": id}));
        assert_eq!(taken.ok(), is_written.then_some(true), "{format}");
    }
}
