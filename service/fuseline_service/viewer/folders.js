// Takes a model out of an exporter's folder, as `fuseline upload FOLDER` does.

const COMPANION = new RegExp(
  "^((tokenizer|tokenizer_config|special_tokens_map|config|generation_config|genai_config" +
    "|modules|sentence_bert_config|config_sentence_transformers|chat_template)\\.json" +
    "|chat_template\\.jinja|\\d+_\\w+/config\\.json|\\d+_Dense\\w*/model\\.safetensors)$",
);
// The page can't read which data files a model names, so it leaves out what is surely something else.
const NOT_DATA =
  /\.(onnx|json|jinja|txt|md|py|model|safetensors|h5|msgpack|ot|pt|npz|xml)$|pytorch_model|openvino/i;
const USUAL = ["model.onnx", "onnx/model.onnx"];

export const isCompanion = (name) => COMPANION.test(name);

/** Each has a `name`, and `files` by their paths inside it. Call it while the drop event lasts. */
export function droppedFolders({ items }) {
  const entries = [...items].map((item) => item.webkitGetAsEntry());
  const read = async (entry) => ({ name: entry.name, files: new Map(await filesIn(entry, "")) });
  return Promise.all(entries.filter((entry) => entry?.isDirectory).map(read));
}

/** From the files of an `<input webkitdirectory>`. */
export function chosenFolder(files) {
  const steps = (file) => file.webkitRelativePath.split("/");
  const shown = [...files].filter((file) => !steps(file).some((step) => step.startsWith(".")));
  return {
    name: shown.length ? steps(shown[0])[0] : "",
    files: new Map(shown.map((file) => [steps(file).slice(1).join("/"), file])),
  };
}

async function filesIn(folder, prefix) {
  const [reader, found] = [folder.createReader(), []];
  const next = () => new Promise((resolve, reject) => reader.readEntries(resolve, reject));
  for (let entries; (entries = await next()).length; ) {
    for (const entry of entries.filter(({ name }) => !name.startsWith("."))) {
      const path = prefix + entry.name;
      if (entry.isDirectory) found.push(...(await filesIn(entry, `${path}/`)));
      else found.push([path, await new Promise((resolve, reject) => entry.file(resolve, reject))]);
    }
  }
  return found;
}

/** The paths of a folder's ONNX files, with the usual one first. */
export function modelsIn({ files }) {
  const rank = (path) => (USUAL.includes(path) ? USUAL.indexOf(path) : USUAL.length);
  const paths = [...files.keys()].filter((path) => /\.onnx$/i.test(path));
  return paths.sort().sort((a, b) => rank(a) - rank(b));
}

/** That model, its data files and its companion files, each under its name in an upload. */
export function filesFor(folder, model) {
  const steps = model.split("/");
  const above = steps.map((_, depth) => steps.slice(0, depth).join("/") + "/".repeat(depth > 0));
  const others = modelsIn(folder).filter((path) => path !== model);
  const chosen = new Map([[steps.at(-1), folder.files.get(model)]]);
  for (const prefix of above) {
    for (const [path, file] of folder.files) {
      const name = path.slice(prefix.length);
      const isData =
        prefix === above.at(-1) && !NOT_DATA.test(name) && !others.some((o) => path.startsWith(o));
      // Of two companions with one name, the one nearer to the model comes later, and wins.
      if (path.startsWith(prefix) && (isData || isCompanion(name))) chosen.set(name, file);
    }
  }
  return [...chosen].map(([name, file]) => new File([file], name));
}
