// The images that wait to go with the next message. They are chosen, pasted or dropped.

export function pictureOf(url) {
  return Object.assign(new Image(), { src: url, alt: "An attached image" });
}

function dataUrlOf(file) {
  return new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve(reader.result);
    reader.onerror = () => reject(reader.error);
    reader.readAsDataURL(file);
  });
}

export class Attachments {
  constructor({ root, attach, files, attached }) {
    this.shown = attached;
    attach.onclick = () => files.click();
    files.onchange = async () => {
      await this.addFiles(files.files);
      files.value = "";
    };
    const receive = (event, { files: given }) => {
      if (attach.hidden || !given.length) return;
      event.preventDefault();
      this.addFiles(given);
    };
    root.onpaste = (event) => receive(event, event.clipboardData);
    root.ondrop = (event) => receive(event, event.dataTransfer);
    root.ondragover = (event) => attach.hidden || event.preventDefault();
  }

  async addFiles(files) {
    const images = [...files].filter((file) => file.type.startsWith("image/"));
    (await Promise.all(images.map(dataUrlOf))).forEach((url) => this.add(url));
  }

  add(url) {
    const button = Object.assign(document.createElement("button"), { title: "Remove this image" });
    button.append(pictureOf(url));
    button.onclick = () => button.remove();
    this.shown.append(button);
  }

  get urls() {
    return [...this.shown.querySelectorAll("img")].map((image) => image.src);
  }

  clear() {
    this.shown.replaceChildren();
  }
}
