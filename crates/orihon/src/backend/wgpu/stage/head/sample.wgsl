// Picks a token from one row of logits, as `ops/pick.rs` defines it.

var<storage, read> logits: array<f32>;
// A draw's adjusted logits as bits, which then become their weights.
var<storage, read_write> chances: array<u32>;
var<storage, read> picks: array<u32>;
var<storage, read> step_words: array<u32>;
var<storage, read_write> results: array<u32>;

// The words of a pick's record, after its row. `NONE` switches off the first three, and `TOP_P`.
const GIVEN = 1u;
const LOGPROBS = 2u;
const SAMPLED_AT = 3u;
// log2(e) over the temperature, or zero for the highest logit.
const SCALE = 4u;
const TOP_K = 5u;
// This and `UNIFORM` are shares of 2^32.
const TOP_P = 6u;
const LIGHTEST = 7u;
const UNIFORM = 8u;
const REPETITION = 9u;
const FREQUENCY = 10u;
const PRESENCE = 11u;
// Each of these two is a start, and then a count.
const ADJUSTMENTS = 12u;
const MASK = 14u;

fn setting(ids: Ids, word: u32) -> u32 {
    return picks[(args.first_pick + ids.group.x) * PICK_WORDS + word];
}

fn is_allowed(ids: Ids, token: u32) -> bool {
    let words = setting(ids, MASK + 1u);
    if token / 32u >= words { return words == 0u; }
    return ((picks[setting(ids, MASK) + token / 32u] >> (token % 32u)) & 1u) != 0u;
}

fn adjust(ids: Ids, token: u32, bias: f32, generated: u32, is_seen: bool) {
    if !is_allowed(ids, token) { return; }
    var logit = logits[ids.group.x * args.width + token] + bias;
    let repetition = bitcast<f32>(setting(ids, REPETITION));
    if is_seen || generated > 0u { logit = select(logit * repetition, logit / repetition, logit > 0.0); }
    if generated > 0u {
        let frequency = bitcast<f32>(setting(ids, FREQUENCY));
        logit -= bitcast<f32>(setting(ids, PRESENCE)) + frequency * f32(generated);
    }
    chances[ids.group.x * args.vocabulary + token] = bitcast<u32>(logit);
}

fn adjust_all(ids: Ids) {
    var sampled = setting(ids, SAMPLED_AT);
    if sampled != NONE { sampled = step_words[sampled]; }
    storageBarrier();
    // If it is listed too, that replaces this.
    if ids.thread == 0u && sampled != NONE { adjust(ids, sampled, 0.0, 1u, true); }
    storageBarrier();
    for (var index = ids.thread; index < setting(ids, ADJUSTMENTS + 1u); index += THREADS) {
        let at = setting(ids, ADJUSTMENTS) + 4u * index;
        let generated = picks[at + 2u] + u32(picks[at] == sampled);
        adjust(ids, picks[at], bitcast<f32>(picks[at + 1u]), generated, picks[at + 3u] != 0u);
    }
    storageBarrier();
}

fn draw(ids: Ids) -> u32 {
    let start = ids.group.x * args.vocabulary;
    adjust_all(ids);
    var own = Best(LOWEST, NONE);
    for (var token = ids.thread; token < args.vocabulary; token += THREADS) {
        let logit = bitcast<f32>(chances[start + token]);
        if logit > own.value { own = Best(logit, token); }
    }
    let best = best_of(ids, own, args.vocabulary - 1u);
    let scale = bitcast<f32>(setting(ids, SCALE));
    if scale == 0.0 { return best.index; }
    for (var token = ids.thread; token < args.vocabulary; token += THREADS) {
        let below = bitcast<f32>(chances[start + token]) - best.value;
        let weight = select(exp2(max(below * scale, -64.0)), 1.0, below == 0.0);
        chances[start + token] = u32(min(weight, 1.0) * 2147483648.0);
    }
    storageBarrier();

    var lightest = 1u;
    if setting(ids, TOP_K) > 0u && setting(ids, TOP_K) < args.vocabulary {
        lightest = max(1u, reaching(ids, vec2u(setting(ids, TOP_K), 0u), lightest, false));
    }
    if setting(ids, TOP_P) != NONE {
        var needed = share_of(weigh_runs(ids, 0u, args.vocabulary, lightest), setting(ids, TOP_P));
        needed.x = max(needed.x, u32(needed.y == 0u));
        lightest = max(lightest, reaching(ids, needed, lightest, true));
    }
    return drawn(ids, max(lightest, setting(ids, LIGHTEST)), setting(ids, UNIFORM));
}

// Each of the likeliest is the best of those that come after the one before.
fn report(ids: Ids, token: u32, peak: f32) {
    let start = ids.group.x * args.width;
    let at = (args.first_pick + ids.group.x) * RESULT_WORDS;
    var sum = 0.0;
    for (var other = ids.thread; other < args.width; other += THREADS) {
        sum += exp(logits[start + other] - peak);
    }
    let log_sum = log(total(ids, sum));
    if ids.thread == 0u { results[at + 2u] = bitcast<u32>(logits[start + token] - peak - log_sum); }
    var last = Best(-LOWEST, 0u);
    for (var place = 0u; place < setting(ids, LOGPROBS); place++) {
        var own = Best(LOWEST, NONE);
        for (var other = ids.thread; other < args.vocabulary; other += THREADS) {
            let logit = logits[start + other];
            let is_later = logit < last.value || (logit == last.value && other > last.index);
            if is_later && logit > own.value { own = Best(logit, other); }
        }
        last = best_of(ids, own, args.vocabulary);
        if ids.thread == 0u {
            results[at + 3u + 2u * place] = select(NONE, last.index, last.index < args.vocabulary);
            results[at + 4u + 2u * place] = bitcast<u32>(last.value - peak - log_sum);
        }
    }
}

@compute @workgroup_size(THREADS)
fn main(ids: Ids) {
    var token = setting(ids, GIVEN);
    var peak = LOWEST;
    for (var other = ids.thread; other < args.width; other += THREADS) {
        let logit = logits[ids.group.x * args.width + other];
        peak = max(peak, select(-LOWEST, logit, is_finite(logit)));
        if token == NONE && other < args.vocabulary {
            let allowed = select(LOWEST, logit, is_allowed(ids, other));
            chances[ids.group.x * args.vocabulary + other] = bitcast<u32>(allowed);
        }
    }
    peak = highest(ids, peak);
    let is_sound = peak < -LOWEST;
    if !is_sound {
        token = 0u;
    } else {
        if token == NONE { token = draw(ids); }
        if setting(ids, LOGPROBS) != NONE { report(ids, token, peak); }
    }
    if ids.thread == 0u {
        results[(args.first_pick + ids.group.x) * RESULT_WORDS] = token;
        results[(args.first_pick + ids.group.x) * RESULT_WORDS + 1u] = u32(is_sound);
    }
}
