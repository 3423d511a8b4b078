/* Decodes a window of a JPEG with the system's libjpeg-turbo. simplejpeg has no call for that.
 *
 * This module is optional. It gives up on anything unusual, and decoding.py then decodes the file without it.
 */
#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include <setjmp.h>
#include <stdio.h>
#include <string.h>

#include <jpeglib.h>

/* Older versions have faults in skipping rows, and a build without SIMD is slower than simplejpeg. */
#if LIBJPEG_TURBO_VERSION_NUMBER < 2001000 || !defined(WITH_SIMD)
#error "Decoding only the crop needs libjpeg-turbo 2.1 or later, with SIMD. Restrike works without it."
#endif

/* Colour is interpolated from the columns on both sides, but not across the edge of what is decoded. */
#define CONTEXT_COLUMNS 4
/* libjpeg moves the left edge to the start of a block, which is at most this wide. */
#define BLOCK_COLUMNS 16
#define SPARE_COLUMNS (2 * CONTEXT_COLUMNS + BLOCK_COLUMNS)
#define ROWS_AT_ONCE 4

typedef struct {
    unsigned int top, left, rows, columns;
} Window;

typedef struct {
    struct jpeg_decompress_struct jpeg;
    struct jpeg_error_mgr errors;
    jmp_buf give_up;
} Decoder;

static void on_error(j_common_ptr jpeg) { longjmp(((Decoder *)jpeg)->give_up, 1); }

static void on_message(j_common_ptr jpeg, int level) {
    if (level < 0) /* A warning, which means that the file is damaged. */
        on_error(jpeg);
}

/* Whether the file is grey, 4:4:4, 4:2:2 or 4:2:0. Other kinds are rare, and versions of libjpeg differ on some. */
static int has_usual_colours(j_decompress_ptr jpeg) {
    const jpeg_component_info *parts = jpeg->comp_info;
    if (jpeg->jpeg_color_space != JCS_YCbCr && jpeg->jpeg_color_space != JCS_GRAYSCALE)
        return 0;
    for (int part = 1; part < jpeg->num_components; part++)
        if (parts[part].h_samp_factor != 1 || parts[part].v_samp_factor != 1)
            return 0;
    return parts[0].v_samp_factor <= parts[0].h_samp_factor && parts[0].h_samp_factor <= 2;
}

/* Whether the next marker ends the image. If it does not, the file may be cut short below the window. */
static int ends_properly(j_decompress_ptr jpeg) {
    const JOCTET *byte = jpeg->src->next_input_byte, *end = byte + jpeg->src->bytes_in_buffer;
    if (jpeg->unread_marker)
        return jpeg->unread_marker == JPEG_EOI;
    while ((byte = memchr(byte, 0xFF, end - byte)) && ++byte < end)
        if (*byte != 0 && *byte != 0xFF)
            return *byte == JPEG_EOI;
    return 0;
}

/* Returns the column of `out` where the window starts, or -1. */
static int decode_window(Decoder *decoder, const Py_buffer *file, Window window, JSAMPLE *out) {
    j_decompress_ptr jpeg = &decoder->jpeg;
    if (setjmp(decoder->give_up))
        return -1;
    jpeg_create_decompress(jpeg);
    jpeg_mem_src(jpeg, file->buf, file->len);
    jpeg_read_header(jpeg, TRUE);
    JDIMENSION bottom = window.top + window.rows, right = window.left + window.columns;
    if (!has_usual_colours(jpeg) || bottom > jpeg->image_height || right > jpeg->image_width)
        return -1;
    jpeg->out_color_space = JCS_EXT_RGB;
    jpeg->dct_method = JDCT_ISLOW;
    jpeg_start_decompress(jpeg);

    JDIMENSION first = window.left - Py_MIN(window.left, CONTEXT_COLUMNS);
    JDIMENSION width = Py_MIN(right + CONTEXT_COLUMNS, jpeg->output_width) - first;
    jpeg_crop_scanline(jpeg, &first, &width);
    size_t stride = 3 * (size_t)(window.columns + SPARE_COLUMNS);
    if (3 * width > stride || jpeg_skip_scanlines(jpeg, window.top) != window.top)
        return -1;
    while (jpeg->output_scanline < bottom) {
        JSAMPROW rows[ROWS_AT_ONCE];
        JDIMENSION count = Py_MIN(bottom - jpeg->output_scanline, ROWS_AT_ONCE);
        for (JDIMENSION row = 0; row < count; row++)
            rows[row] = out + (jpeg->output_scanline - window.top + row) * stride;
        if (!jpeg_read_scanlines(jpeg, rows, count))
            return -1;
    }
    return ends_properly(jpeg) ? (int)(window.left - first) : -1;
}

static PyObject *decode(PyObject *module, PyObject *args) {
    Py_buffer file, out;
    int top, left, rows, columns, start = -1;
    if (!PyArg_ParseTuple(args, "y*(iiii)w*", &file, &top, &left, &rows, &columns, &out))
        return NULL;
    if (top >= 0 && left >= 0 && rows > 0 && columns > 0 && out.len / 3 / rows - SPARE_COLUMNS == columns) {
        Decoder decoder = {0};
        decoder.jpeg.err = jpeg_std_error(&decoder.errors);
        decoder.errors.error_exit = on_error;
        decoder.errors.emit_message = on_message;
        Py_BEGIN_ALLOW_THREADS
        start = decode_window(&decoder, &file, (Window){top, left, rows, columns}, out.buf);
        jpeg_destroy_decompress(&decoder.jpeg);
        Py_END_ALLOW_THREADS
    }
    PyBuffer_Release(&file);
    PyBuffer_Release(&out);
    return start < 0 ? Py_NewRef(Py_None) : PyLong_FromLong(start);
}

PyDoc_STRVAR(decode_doc, "decode(jpeg, (top, left, rows, columns), out)\n\n"
             "Decodes the window into uint8 [rows, columns + SPARE_COLUMNS, 3].\n"
             "Returns the column of `out` where the window starts, or None if it gave up.");

static PyMethodDef methods[] = {{"decode", decode, METH_VARARGS, decode_doc}, {NULL}};
static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "jpeg_window", .m_methods = methods};

PyMODINIT_FUNC PyInit_jpeg_window(void) {
    PyObject *module = PyModule_Create(&definition);
    if (module && PyModule_AddIntMacro(module, SPARE_COLUMNS) < 0)
        Py_CLEAR(module);
    return module;
}
