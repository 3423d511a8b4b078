/* Turns RGB bytes into three planes of floats in one pass, where NumPy needs four.
 *
 * This module is optional. It only copies values from a table, so no compiler or flag can change a result.
 */
#define PY_SSIZE_T_CLEAN
#include <Python.h>

#define LEVELS 256

static void fill_planes(const uint8_t *pixels, const float *table, float *__restrict out, size_t area) {
    for (size_t place = 0; place < area; place++)
        for (size_t channel = 0; channel < 3; channel++)
            out[channel * area + place] = table[channel * LEVELS + pixels[3 * place + channel]];
}

static PyObject *look_up(PyObject *module, PyObject *args) {
    Py_buffer pixels, table, out;
    Py_ssize_t area;
    if (!PyArg_ParseTuple(args, "y*y*w*n", &pixels, &table, &out, &area))
        return NULL;
    int fits = area > 0 && pixels.len % 3 == 0 && pixels.len / 3 % area == 0 &&
               table.len == 3 * LEVELS * sizeof(float) && (size_t)out.len == pixels.len * sizeof(float);
    if (fits) {
        Py_BEGIN_ALLOW_THREADS
        for (Py_ssize_t start = 0; start < pixels.len; start += 3 * area)
            fill_planes((uint8_t *)pixels.buf + start, table.buf, (float *)out.buf + start, area);
        Py_END_ALLOW_THREADS
    }
    PyBuffer_Release(&pixels);
    PyBuffer_Release(&table);
    PyBuffer_Release(&out);
    return fits ? Py_NewRef(Py_None) : PyErr_Format(PyExc_ValueError, "The sizes of the arrays do not agree.");
}

PyDoc_STRVAR(look_up_doc, "look_up(pixels, table, out, area)\n\n"
             "Fills float32 [images, 3, area] from uint8 [images, area, 3], through a float32 table of [3, 256].");

static PyMethodDef methods[] = {{"look_up", look_up, METH_VARARGS, look_up_doc}, {NULL}};
static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "planes", .m_methods = methods};

PyMODINIT_FUNC PyInit_planes(void) { return PyModule_Create(&definition); }
