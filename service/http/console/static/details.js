// What a version takes and gives, what runs where, and how it was verified.

import { loadVersion } from "./actions.js";
import { h } from "./dom.js";
import { bytes, count, duration, runtime, sentence, small } from "./format.js";
import { badge, button, card, facts, meter, note, table, verdict } from "./parts.js";
import { counted, identity, state } from "./state.js";
import { steps } from "./steps.js";

const NO_LIMIT = 2 ** 31 - 1;

export function details(version) {
  const signature = card("Signature", null, withSignature(version, tensors));
  if (version.kind === "ensemble") return [steps(version), signature];
  if (version.kind === "python") return h(".pair", signature, code(version));
  return [version.engine.task && task(version), h(".pair", signature, verification(version.verification)), h(".pair", placement(version), build(version))];
}

function task({ engine, options }) {
  const { kind, takes, max_tokens: tokens, image_size: size, dimensions, pooling, normalize, labels, scoring, prompts, default_prompt: usual } = engine.task;
  const named = Object.entries(prompts ?? {}).filter(([, text]) => text);
  return card("Task", h("span.muted", "From the model's files and options"), facts([
    ["Does", `${{ embed: "Embeds", rerank: "Reranks", classify: "Classifies" }[kind]} ${takes === "text" ? "text" : "images"}`],
    tokens && ["Longest input", count(tokens, "token")],
    size && ["Picture size", `${size.join(" × ")} pixels`],
    pooling && ["Pooling", pooling],
    normalize != null && ["Normalized", normalize ? "Yes" : "No"],
    dimensions && ["Embedding size", count(dimensions, "value")],
    labels && ["Labels", labels.toLocaleString("en")],
    scoring && ["Scores", scoring === "none" ? "As the model gives them" : scoring],
    named.length > 0 && ["Prompts", named.map(([prompt]) => prompt).join(", ")],
    usual && ["Default prompt", JSON.stringify(usual)],
    options.hub_id && ["Also called", options.hub_id],
  ]));
}

export function withSignature(version, draw) {
  const signature = state.signatures.get(identity(version));
  if (!signature) return h("p.muted", "Reading…");
  if (!signature.error) return draw(signature);
  const canLoad = signature.status === 404 && version.answers_for.length > 0;
  return note("warn", sentence(signature.error), " ", canLoad && button("Load this version", () => loadVersion(version), { class: "small" }));
}

export const ranges = (dims) =>
  shape(dims.map(({ min, max, name }) => h("span", { title: name }, min === max ? min : max >= NO_LIMIT ? "any" : `${min}–${max}`)));

export const shape = (sizes) =>
  h("code.shape", sizes.length ? sizes.map((size, axis) => [axis > 0 && " × ", size === -1 ? "any" : size]) : "scalar");

const name = (text) => h("code.wraps", text);

function tensors({ inputs, outputs }) {
  const row = (side, tensor, sizes) => ({ cells: [h("span.muted", side), name(tensor.name), tensor.datatype, sizes] });
  return table(["Side", "Tensor", "Type", "Shape"], [
    ...inputs.map((tensor) => row(tensor.optional ? "In, optional" : "In", tensor, ranges(tensor.dims))),
    ...outputs.map((tensor) => row("Out", tensor, shape(tensor.shape))),
  ]);
}

const differs = (error, { tolerance }) => Boolean(error.fault) || Math.max(error.relative_l2, error.score_error) > tolerance;

export function verification(report) {
  const outputs = Object.entries(report.outputs);
  const subject = report.engine_executed ? "The engine" : `The converted graph${report.emulated ? ", emulated," : ""}`;
  return card("Verification", verdict(report),
    report.reason && report.passed !== false && note("warn", sentence(report.reason)),
    outputs.length > 0 && [
      table(["Output", ">Relative L2", ">Largest error", ">Cosine", ">Agreement"], outputs.map(([output, error]) => ({
        cells: [
          [name(output), error.new_nans > 0 && badge("bad", count(error.new_nans, "new NaN")),
            differs(error, report) && [" ", badge("bad", "Differs")]],
          small(error.relative_l2), small(error.max_abs), error.cosine?.toFixed(6),
          error.agreement == null ? "" : `${Math.floor(error.agreement * 1e4) / 100}%`,
        ],
      }))),
      h("p.muted", `${subject} was compared with the original on ${count(report.shapes.length, `${report.samples} input`)}, `,
        `to a tolerance of ${report.tolerance}.`, !report.engine_executed && " No TensorRT engine was run."),
    ]);
}

function placement({ engine, runs_on }) {
  const total = engine.segments.reduce((sum, segment) => sum + segment.nodes, 0);
  const isTensorRT = (segment) => segment.backend === "tensorrt";
  const onGpu = (segment) => isTensorRT(segment) && runs_on !== "onnxruntime";
  return card("What runs where", null,
    meter("Each part's share of the nodes",
      ...engine.segments.map((segment) => [total ? segment.nodes / total : 1, onGpu(segment) ? "good" : "warn"])),
    table(["Part", ">Nodes", "Built for", "Runs in"], engine.segments.map((segment, index) => ({
      cells: [index + 1, segment.nodes, isTensorRT(segment) ? "TensorRT" : "ONNX Runtime",
        badge(onGpu(segment) ? "good" : "warn", runtime(onGpu(segment) ? runs_on : "onnxruntime"))],
    }))),
    nodes("left out of TensorRT", engine.segments.flatMap((segment) => segment.left_out ?? [])),
    nodes(["int8", "fp8"].includes(engine.precision) ? `kept out of ${engine.precision.toUpperCase()}` : "kept in FP32", engine.kept_in_fp32),
    [...engine.notes, ...engine.repairs].map((text) => h("p.muted", sentence(text))));
}

const nodes = (what, list) =>
  list.length > 0 && h("details", h("summary", `${count(list.length, "node")} ${what}`),
    table(["Node", "Operator", "Why"],
      list.map(({ node, operator, reason }) => ({ cells: [name(node), operator, h("span.wraps", reason)] }))));

const code = (version) =>
  card("Python model", null,
    facts([["Code", version.files.join(", ")], ["In memory", counted(version)?.loaded ? "Loaded" : "Not loaded"]]),
    h("p.muted", "It runs in processes of its own. No engine is built, and nothing is verified."));

function build(version) {
  const { engine, files } = version;
  const here = counted(version);
  return card("Engine", h("code.muted", { title: engine.key }, engine.key.slice(0, 8)), facts([
    ["Built with", `${engine.builder}, ${engine.target}`],
    ["Build time", `${duration(engine.build_seconds)}${engine.cache_hit ? ", found in the cache" : ""}`],
    ["Precision", `${engine.precision.toUpperCase()}${engine.lowered_nodes ? `, in ${count(engine.lowered_nodes, "node")}` : ""}`],
    ["Workspace", bytes(engine.workspace_bytes)],
    ["Batching", engine.batching ? `Up to ${count(engine.max_batch_size, "row")}` : `Off: ${engine.batching_reason}`],
    ["Padding", engine.padding ? "Different lengths share batches" : `Off: ${engine.batching ? engine.padding_reason : "callers share no batch"}`],
    ["In memory", !here?.loaded ? "Not loaded" : here.gpu_bytes ? `${bytes(here.gpu_bytes)} of each GPU` : "Loaded on the CPU"],
    ["Files", files.length > 4 ? `${files.slice(0, 3).join(", ")} and ${files.length - 3} more` : files.join(", ")],
  ]));
}
