// Which files of a Hugging Face folder make up its model, by their names. It follows converters/model_files.py.

const IN_ROOT = /^((config|config_sentence_transformers|modules|sentence_[\w-]+_config|preprocessor_config|tokenizer|tokenizer_config|special_tokens_map|added_tokens|vocab)\.json|(vocab|merges)\.txt)$/i;
const IN_MODULE = /^\d+_\w+\/(config\.json|model\.safetensors)$/i;
const SENTENCEPIECE = /^(spiece|spm|tokenizer|sentencepiece(\.bpe)?)\.model$/i;
const SHARD = /^model-\d+-of-\d+\.safetensors$/;
const PICKLE = /\.(bin|pt|pth|ckpt|pkl)$/;
const INEXACT = /quant|optimi[sz]ed|int[48]|[48].?bit|bnb4|fp8|(fp|bf|float)16|(?<![a-z0-9])(q[248]|[iu]8|f16|half|qdq|o[1-4]|awq|gptq)(?![0-9])/i;
const [SAFETENSORS, INDEX] = ["model.safetensors", "model.safetensors.index.json"];

/**
 * Null unless the paths include a config or a tokenizer. Otherwise gives the folder that they lie in as `root`, the
 * `main` file, the `others` that go with it, and with no main file the ONNX `rivals` or a `pickle`.
 */
export function hubFiles(paths) {
  const configs = paths.map((path) => path.split("/")).filter((parts) => IN_ROOT.test(parts.at(-1)));
  if (!configs.length) return null;
  const [top = []] = configs.filter((parts) => !IN_MODULE.test(parts.slice(-2).join("/"))).sort((a, b) => a.length - b.length);
  const root = top.slice(0, -1).map((part) => `${part}/`).join("");
  const byName = new Map(paths.map((path) => [path.startsWith(root) ? path.slice(root.length) : path, path]));
  const names = [...byName.keys()];
  const graphs = names.filter((name) => /\.onnx$/i.test(name));
  const main = chooseMain(names, graphs);
  const hasTokenizer = names.some((name) => name.toLowerCase() === "tokenizer.json");
  const kinds = [IN_ROOT, IN_MODULE, !hasTokenizer && SENTENCEPIECE, main === INDEX && SHARD].filter(Boolean);
  return {
    root,
    main: byName.get(main),
    isInexact: INEXACT.test(main ?? ""),
    others: names.filter((name) => kinds.some((kind) => kind.test(name))).map((name) => byName.get(name)),
    rivals: main ? [] : graphs.map((name) => byName.get(name)),
    pickle: paths.find((path) => PICKLE.test(path)),
  };
}

function chooseMain(names, graphs) {
  const only = (list) => (list.length === 1 ? list[0] : undefined);
  return ["model.onnx", "onnx/model.onnx"].map((usual) => graphs.find((name) => name.toLowerCase() === usual)).find(Boolean)
    ?? [SAFETENSORS, INDEX].find((name) => names.includes(name))
    ?? only(graphs.filter((name) => !INEXACT.test(name)))
    ?? only(graphs);
}
